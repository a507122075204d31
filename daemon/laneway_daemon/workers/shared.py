"""The workers of all models share the cores, the metrics and the demand for low latency."""

import asyncio
from collections.abc import Callable

from laneway_abi.protocol.records import Totals
from laneway_daemon.disk_cache.cache import DiskCache
from laneway_daemon.machine import Machine
from laneway_daemon.observe.metrics import Metrics
from laneway_daemon.observe.trace import Trace
from laneway_daemon.settings import Settings
from laneway_daemon.workers.sizing import cpu_shares
from laneway_daemon.workers.time_sharing import TimeSharing

LATENCY_LINGER_S = 2.0  # after the last interactive request, in case another follows


class LatencyDemand:
    """This daemon-wide flag tells workers to keep their steps short for interactive requests.

    `wanted` is true while any model has an interactive job, and for `LATENCY_LINGER_S` after. Each
    `Supervisor` watches it, and copies it to its worker's `latency_wanted` signal.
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
    """This holds the metrics, trace, disk cache and CPU scheduling that all models have in common.

    `Service` makes one, and every `WorkerPool` uses it. The CPUs are divided into `shares`. Every
    model has one worker on each share, and a `TimeSharing` for that share picks among them.
    """

    def __init__(self, settings: Settings, machine: Machine, trace: Trace | None) -> None:
        self.model_count = 0  # `ModelRegistry` keeps it current
        self.totals, self.metrics, self.trace = Totals(), Metrics(), trace
        self.latency, self.machine = LatencyDemand(), machine
        self.disk_cache = DiskCache(settings.cache_path, int(settings.disk_cache * 1e9))
        self.shares = cpu_shares(settings, machine)
        self.time_sharing = [TimeSharing() for _ in self.shares]
