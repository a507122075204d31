"""The number of threads for a step that only decodes is chosen by timing such steps.

Decoding waits on memory, so more threads can be slower: an efficiency core holds up the others, and
two threads of a core share its cache. The count never changes a logit, so real steps are timed.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import repeat
from statistics import median

log = logging.getLogger(__name__)

TRIAL_ROUNDS = 5
STEPS_BETWEEN_TRIALS = 2000  # the machine's other work changes
_NEARLY_AS_FAST = 1.02  # then fewer threads are better, as they leave cores to other programs


class DecodeThreads:
    """This chooses among some thread counts, apart for batches of 1, 2 to 3, 4 to 7 and so on.

    Call `next_count` before a step, and `record` if the step was finished.
    """

    def __init__(self, choices: Sequence[int]) -> None:
        self._choices = choices
        self._schedules: dict[int, Iterator[int]] = {}
        self._times: dict[int, dict[int, list[float]]] = {}  # of each batch size that is on trial

    def next_count(self, rows: int) -> int:
        """Return the threads for the next step, which decodes this many rows."""
        if len(self._choices) == 1:
            return self._choices[0]
        size = rows.bit_length()
        if size not in self._schedules:
            self._schedules[size] = self._schedule(size)
        return next(self._schedules[size])

    def record(self, rows: int, threads: int, seconds: float) -> None:
        """Note how long a step took."""
        if times := self._times.get(rows.bit_length()):
            times[threads].append(seconds)

    def _schedule(self, size: int) -> Iterator[int]:
        """Yield the thread count of every step of one batch size: a trial, and then its winner."""
        chosen = self._choices[0]
        while True:
            times = self._times[size] = {count: [] for count in self._choices}
            while min(map(len, times.values())) < TRIAL_ROUNDS:
                yield min(times, key=lambda count: len(times[count]))
            medians = {count: median(each) for count, each in self._times.pop(size).items()}
            limit = min(medians.values()) * _NEARLY_AS_FAST
            if (best := min(count for count in medians if medians[count] <= limit)) != chosen:
                log.info("batches from %d on decode fastest on %d threads", 2 ** (size - 1), best)
            chosen = best
            yield from repeat(chosen, STEPS_BETWEEN_TRIALS)
