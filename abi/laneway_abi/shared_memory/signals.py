"""The two words that a daemon writes and a busy worker reads between steps."""

from laneway_abi.shared_memory import atomics
from laneway_abi.shared_memory.regions import Region

SIGNALS_BYTES = 16


class Signals:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._yield_address = region.address
        self.latency_address = region.address + 8

    @property
    def yield_requested(self) -> int:
        """A counter, with no reset to race with: a tick ends once it differs from its plan's."""
        return int(atomics.load(self._yield_address))

    def request_yield(self) -> None:
        atomics.store(self._yield_address, self.yield_requested + 1)

    @property
    def latency_wanted(self) -> bool:
        return bool(atomics.load(self.latency_address))

    @latency_wanted.setter
    def latency_wanted(self, wanted: bool) -> None:
        atomics.store(self.latency_address, wanted)
