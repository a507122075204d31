"""The number of threads for a step that only decodes is chosen by timing such steps.

Decoding waits on memory, so more threads can be slower: an efficiency core holds up the others, and
two threads of a core share its cache. The count never changes a logit, so real steps are timed.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import repeat
from statistics import median
from typing import NamedTuple

log = logging.getLogger(__name__)

TRIAL_ROUNDS = 5
STEPS_BETWEEN_TRIALS = 2000  # the machine's other work changes
_NEARLY_AS_FAST = 1.02  # then fewer threads are better, as they leave cores to other programs
_DEEP_TOKENS = 1024  # from about here on, attention is a large part of a step


class StepKind(NamedTuple):
    """Steps of one kind are timed together. Each figure is rounded down to a power of two."""

    rows: int
    depth: int  # of the deepest sequence, or 0 for less than `_DEEP_TOKENS`

    @classmethod
    def of(cls, rows: int, depth: int) -> "StepKind":
        """Return the kind of a step that decodes so many rows, at up to this depth."""
        return cls(_round_down(rows), _round_down(depth) if depth >= _DEEP_TOKENS else 0)


def _round_down(count: int) -> int:
    """Return the largest power of two that is no more than a positive count."""
    return 1 << (count.bit_length() - 1)


class DecodeThreads:
    """This chooses among some thread counts, apart for each kind of step.

    Call `next_count` before a step, and `record` if the step was finished.
    """

    def __init__(self, choices: Sequence[int]) -> None:
        self._choices = choices
        self._schedules: dict[StepKind, Iterator[int]] = {}
        self._times: dict[StepKind, dict[int, list[float]]] = {}  # of each kind that is on trial

    def next_count(self, kind: StepKind) -> int:
        """Return the threads for the next step."""
        if kind not in self._schedules:
            self._schedules[kind] = self._schedule(kind)
        return next(self._schedules[kind])

    def record(self, kind: StepKind, threads: int, seconds: float) -> None:
        """Note how long a step took."""
        if times := self._times.get(kind):
            times[threads].append(seconds)

    def _schedule(self, kind: StepKind) -> Iterator[int]:
        """Yield the thread count of every step of one kind: a trial, and then its winner."""
        chosen = self._choices[0]
        while True:
            times = self._times[kind] = {count: [] for count in self._choices}
            while min(map(len, times.values())) < TRIAL_ROUNDS:
                yield min(times, key=lambda count: len(times[count]))
            medians = {count: median(each) for count, each in self._times.pop(kind).items()}
            limit = min(medians.values()) * _NEARLY_AS_FAST
            if (best := min(count for count in medians if medians[count] <= limit)) != chosen:
                log.info("%d threads decode fastest, from %d rows and a depth of %d", best, *kind)
            chosen = best
            yield from repeat(chosen, STEPS_BETWEEN_TRIALS)
