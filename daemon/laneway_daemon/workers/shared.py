"""The workers of all models share the cores, the metrics and the demand for low latency."""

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
    """Latency demand tells workers when to keep their steps short.

    It is on while an interactive request is live on any model, and for a little while after.
    """

    def __init__(self) -> None:
        self.wanted = False
        self.watchers: list[Callable[[], None]] = []
        self._interactive = 0
        self._linger: asyncio.TimerHandle | None = None

    def count_interactive(self, change: int) -> None:
        """Record that an interactive job has begun (+1) or ended (-1), and update the demand."""
        self._interactive += change
        if self._linger:
            self._linger.cancel()
        if self._interactive:
            self._set_wanted(True)
        else:
            self._linger = asyncio.get_running_loop().call_later(
                LATENCY_LINGER_S, self._set_wanted, False
            )

    def _set_wanted(self, wanted: bool) -> None:
        """Turn the demand for low latency on or off, and tell every watcher."""
        self.wanted = wanted
        for watcher in self.watchers:
            watcher()


class SharedResources:
    """Shared resources are what all of a daemon's models use in common.

    The CPUs are cut into shares, and every model has one worker on each share.
    """

    def __init__(
        self, settings: Settings, model_count: int, machine: Machine, trace: Trace | None
    ) -> None:
        self.model_count = model_count
        self.totals, self.metrics, self.trace = Totals(), Metrics(), trace
        self.latency = LatencyDemand()
        self.shares = cpu_shares(settings, machine)
        self.time_sharing = [TimeSharing() for _ in self.shares]
