"""A run's figures are kept here, and give their medians, spread and ratios."""

import statistics
from dataclasses import dataclass, field

from laneway_bench.limits import Limits


@dataclass
class Row:
    """This row of the results table holds one measurement, such as the throughput of `decode:8`.

    `rounds` maps the name of each server under test to its value in each repetition.
    """

    workload: str
    title: str
    figure: str
    unit: str
    rounds: dict[str, list[float]] = field(default_factory=dict)  # by target

    def median(self, target: str) -> float:
        """Return the median of the values that were measured on the server named `target`."""
        return statistics.median(self.rounds[target])

    def spread(self, target: str) -> float:
        """Return half the range of one server's measured values, as a fraction of their median."""
        values = self.rounds[target]
        return (max(values) - min(values)) / 2 / (self.median(target) or 1)

    def advantage(self, target: str, baseline: str) -> float | None:
        """Return how many times better one server's median is than the baseline server's.

        Below 1 is a loss, whatever the unit. None means that one has no values, or the divisor is
        0.
        """
        if target not in self.rounds or baseline not in self.rounds:
            return None
        ours, theirs = self.median(target), self.median(baseline)
        better, worse = (ours, theirs) if self.unit.endswith("/s") else (theirs, ours)
        return better / worse if worse else None


@dataclass
class Results:
    """This holds all that one run of `laneway-bench` measured, for every server and workload.

    `run_rounds` fills it in. The table, chart.svg and results.json are made from it.
    """

    version: str
    limits: Limits
    targets: list[str]  # the last is the baseline
    rows: list[Row] = field(default_factory=list)
    peak_memory_bytes: dict[str, int] = field(default_factory=dict)
    weight_bytes: float | None = None  # read for each token
    weight_products: float | None = None  # multiplied for each prompt token

    def find_or_add_row(self, workload: str, title: str, figure: str, unit: str) -> Row:
        """Return the `Row` for one named measurement of a workload, adding it if it is new."""
        if not any((row.workload, row.figure) == (workload, figure) for row in self.rows):
            self.rows.append(Row(workload, title, figure, unit))
        return next(row for row in self.rows if (row.workload, row.figure) == (workload, figure))

    @property
    def headlines(self) -> list[Row]:
        """Return each workload's first `Row`, which is its main measurement."""
        return list({row.workload: row for row in reversed(self.rows)}.values())[::-1]

    def share_of_limit(self, row: Row, target: str) -> tuple[float, str] | None:
        """Return the fraction of the machine's peak rate that a server reached, and its name.

        One stream's decode is compared with "bandwidth", and prefill with "int8 rate". Other rows,
        and a run that was not told the model's size, give None.
        """
        limits = self.limits
        if (row.workload, row.figure) == ("decode:1", "throughput") and self.weight_bytes:
            return row.median(target) * self.weight_bytes / limits.read_bytes_per_s, "bandwidth"
        if row.figure == "prefill" and self.weight_products and limits.int8_products_per_s:
            products_per_s = row.median(target) * self.weight_products
            return products_per_s / limits.int8_products_per_s, "int8 rate"
        return None


def format_number(value: float) -> str:
    """Spell a number with three significant digits, or whole from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
