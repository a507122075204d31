"""What the workers of every model have in common: the cores, the counts, and who is watching."""

import asyncio
from collections.abc import Callable

from laneway_abi.protocol.records import Totals
from laneway_daemon.machine import Machine
from laneway_daemon.observe.metrics import Metrics
from laneway_daemon.observe.trace import Trace
from laneway_daemon.settings import Settings
from laneway_daemon.workers.sizing import cpu_shares
from laneway_daemon.workers.time_sharing import TimeSharing

LATENCY_LINGER_S = 2.0  # after the last interactive request, in case another follows


class LatencyDemand:
    """It is wanted while an interactive request is live on any model."""

    def __init__(self) -> None:
        self.wanted = False
        self.watchers: list[Callable[[], None]] = []
        self._interactive = 0
        self._linger: asyncio.TimerHandle | None = None

    def count_interactive(self, change: int) -> None:
        self._interactive += change
        if self._linger:
            self._linger.cancel()
        if self._interactive:
            self._want(True)
        else:
            self._linger = asyncio.get_running_loop().call_later(
                LATENCY_LINGER_S, self._want, False
            )

    def _want(self, wanted: bool) -> None:
        self.wanted = wanted
        for watcher in self.watchers:
            watcher()


class SharedResources:
    """Every model has one worker on each share of the CPUs."""

    def __init__(
        self, settings: Settings, model_count: int, machine: Machine, trace: Trace | None
    ) -> None:
        self.model_count = model_count
        self.totals, self.metrics, self.trace = Totals(), Metrics(), trace
        self.latency = LatencyDemand()
        self.shares = cpu_shares(settings, machine)
        self.cores = [TimeSharing() for _ in self.shares]
