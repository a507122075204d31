// These functions spell numbers as people read them.

const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** Spell a number rounded to a whole one, with commas between thousands. */
export const formatWhole = (number) => GROUPED.format(number);

/** Spell a duration in milliseconds, or from one second up in seconds. */
export const formatDuration = (ms) =>
  ms < 999.5 ? `${formatWhole(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
