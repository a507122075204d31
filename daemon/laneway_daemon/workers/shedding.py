"""Cached prefixes give their memory back once they have long been unused, or memory is short."""

import asyncio
import math
import time

from laneway_daemon.machine import Machine
from laneway_daemon.workers.supervisor import Supervisor

_CHECK_S = 5.0
_SHORT_OF_MEMORY = 0.1  # of all memory is available; at half of that, idle models are unloaded
_SHARE_TO_SHED = 0.5  # of a worker's pages, at each check while memory is short


async def shed_prefixes(
    supervisors: list[Supervisor], machine: Machine, keep_s: float, has_work: asyncio.Event
) -> None:
    """Shrink some workers' prefix caches when that is due, until cancelled.

    A prefix is kept for `keep_s` after its last use, or at 0 for ever. While the workers hold
    nothing, this sleeps until `has_work` is set.
    """
    while await has_work.wait():
        await asyncio.sleep(min(_CHECK_S, keep_s or _CHECK_S))
        is_short = machine.available_bytes() < _SHORT_OF_MEMORY * machine.total_bytes()
        unused_since_s = time.monotonic() - (keep_s or math.inf)
        has_work.clear()
        for supervisor in supervisors:
            table = supervisor.scheduler.lane_table
            idle = table.prefix_cache.idle if table else ()
            if any(is_short or sequence.used_s <= unused_since_s for sequence in idle):
                supervisor.scheduler.shed(unused_since_s, _SHARE_TO_SHED * is_short)
                supervisor.wake()
            if supervisor.scheduler.jobs or (table and table.pages.used):
                has_work.set()
