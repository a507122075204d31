"""A daemon signals to a busy worker through two words of shared memory."""

from laneway_abi.shared_memory import atomics
from laneway_abi.shared_memory.regions import Region

SIGNALS_BYTES = 16


class Signals:
    """Through these two words of shared memory, the daemon can interrupt a busy worker.

    `yield_requested` ends the worker's tick, and `latency_wanted` asks for short steps. The worker
    reads both between steps, and its kernels read one of them during a step, by its address.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self.yield_address = region.address
        self.latency_address = region.address + 8

    @property
    def yield_requested(self) -> int:
        """Return how many times `request_yield` has been called.

        The worker ends its tick once this differs from `Plan.yield_requested`. It is a counter and
        not a flag, so that there is no reset to race with.
        """
        return int(atomics.load(self.yield_address))

    def request_yield(self) -> None:
        """Ask the worker to end its tick at the next step boundary."""
        atomics.store(self.yield_address, self.yield_requested + 1)

    @property
    def latency_wanted(self) -> bool:
        """Return whether the worker should keep its steps short, because a person is waiting."""
        return bool(atomics.load(self.latency_address))

    @latency_wanted.setter
    def latency_wanted(self, wanted: bool) -> None:
        atomics.store(self.latency_address, wanted)
