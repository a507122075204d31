"""One worker process's part of the disk cache is its copier, a reader and a saver."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from laneway_abi.processes.plans import EngineInfo
from laneway_daemon.disk_cache.cache import DiskCache
from laneway_daemon.disk_cache.copier_link import CopierLink
from laneway_daemon.disk_cache.reader import Reader
from laneway_daemon.disk_cache.saver import Saver
from laneway_daemon.scheduler.lane_table import Lane
from laneway_daemon.scheduler.scheduler import Scheduler

log = logging.getLogger("laneway")


class DiskTier:
    """This runs the tasks that read and save for one worker, from its load until it ends.

    `wake` asks for a new plan, and `kill` for a new worker. `Saver` describes the other two.
    """

    def __init__(
        self,
        cache: DiskCache,
        end: socket.socket,
        scheduler: Scheduler,
        info: EngineInfo,
        *,
        patience_s: float,
        is_busy: Callable[[], bool],
        is_sound: Callable[[], bool],
        wake: Callable[[], None],
        kill: Callable[[], None],
    ) -> None:
        assert scheduler.lane_table
        self._copier, self._wake, self._kill = CopierLink(end), wake, kill
        self.reader = Reader(cache, self._copier, scheduler, info, patience_s)
        scheduler.worth_reading = self.reader.worth_reading
        self.saver = Saver(cache, self._copier, scheduler.lane_table, info, is_busy, is_sound)
        self._tasks: set[asyncio.Task[None]] = set()
        self._start(self.saver.run())

    def read(self, lane: Lane) -> None:
        """Start to fill a lane, once the plan that reserves its pages has been sent."""
        self._start(self.reader.read(lane))

    def close(self) -> None:
        """End every task, and the link to the copier."""
        self._copier.close()
        self.saver.give_up()
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a task, after which the worker needs a new plan."""

        def conclude(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("replacing a worker after an internal error", exc_info=error)
                self._kill()
            self._wake()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(conclude)
