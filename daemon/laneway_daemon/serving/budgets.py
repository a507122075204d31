"""Budgets bound what requests may hold: places in the queue, and shared memory for logits."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from laneway_abi.errors import Overloaded
from laneway_abi.protocol.options import Priority
from laneway_abi.shared_memory.rings import WORD_BYTES

LOGITS_SLOTS = 8
LOGITS_BUDGET_BYTES = 32 * 2**20
_MOST_LOGITS_RINGS = 64  # one plan may carry the descriptors of them all


Queue = Priority | Literal["laneless"]  # laneless: tokenizing, calls on the store, and the like


class QueueBudget:
    """This counts a daemon's open requests, so that `Service` can refuse those over the limit.

    The limit is the number of lanes plus `--max-queue`. It applies separately to each priority, and
    to requests that need no lane, so a queue full of batch work never turns a chat away.
    """

    def __init__(self, lanes: int, max_queue: int) -> None:
        self._lanes, self._max_queue = lanes, max_queue
        self._taken: Counter[Queue] = Counter()

    def take(self, priority: Queue, *, resumed: bool) -> None:
        """Count one more open request of this priority, or raise Overloaded at the limit.

        A resumed stream was admitted once before, so its limit is twice as high.
        """
        if self._taken[priority] >= (self._lanes + self._max_queue) * (2 if resumed else 1):
            raise Overloaded(
                f"{self._taken[priority]} {priority} requests are running or waiting, which fills "
                f"{self._lanes} lanes and --max-queue {self._max_queue}; try again shortly"
            )
        self._taken[priority] += 1

    def give_back(self, priority: Queue) -> None:
        """Stop counting a request that `take` counted, now that it has ended."""
        self._taken[priority] -= 1


class LogitsBudget:
    """This limits the number and total size of the rings that carry logits to clients.

    A daemon has one. Each request with the `logits` option holds a reservation in it until it ends.
    """

    def __init__(self) -> None:
        self._rings = self._bytes = 0

    @contextmanager
    def ring(self, vocabulary: int) -> Iterator[int]:
        """Reserve memory for one logits ring during a `with` block, and yield its slot count.

        The ring itself is not created. Raise Overloaded if it would pass `LOGITS_BUDGET_BYTES` or
        `_MOST_LOGITS_RINGS`, though a first ring is allowed at any size.
        """
        size = LOGITS_SLOTS * vocabulary * WORD_BYTES
        over_budget = self._rings and self._bytes + size > LOGITS_BUDGET_BYTES
        if over_budget or self._rings >= _MOST_LOGITS_RINGS:
            raise Overloaded(
                f"{self._rings} streams already receive logits, which is the limit; "
                "try again shortly"
            )
        self._rings, self._bytes = self._rings + 1, self._bytes + size
        try:
            yield LOGITS_SLOTS
        finally:
            self._rings, self._bytes = self._rings - 1, self._bytes - size
