"""A reader fills one worker's lanes from the disk cache, where that beats computing."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from laneway_abi.processes.plans import EngineInfo, Stepped
from laneway_daemon.disk_cache.cache import DiskCache
from laneway_daemon.disk_cache.copier_link import CopierLink
from laneway_daemon.disk_cache.entries import Entry
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.lane_table import Lane
from laneway_daemon.scheduler.page_hashes import first_hash
from laneway_daemon.scheduler.scheduler import Scheduler

log = logging.getLogger("laneway")

_LEAST_GAIN_TOKENS = 64  # over what memory has
_FILES_AT_ONCE = 16
_MEASURABLE_TOKENS, _MEASURABLE_S = 16, 0.015
_SMOOTHING = 0.25
_READ_RATE_LIFE_S = 600.0  # a disk that was too slow is then tried again


class Reader:
    """This tells a scheduler how far to read for a job, and then has the copier read that far.

    It measures both reading and computing. Until it knows the two, it takes reading to be faster.
    """

    def __init__(
        self,
        cache: DiskCache,
        copier: CopierLink,
        scheduler: Scheduler,
        info: EngineInfo,
        patience_s: float,
    ) -> None:
        self._cache, self._copier, self._scheduler, self._info = cache, copier, scheduler, info
        self._patience_s = patience_s
        self._token_s = self._byte_s = self._measured_s = 0.0
        self._turn = asyncio.Lock()  # so that few files are open, and the wait is for the disk

    def record_step(self, step: Stepped) -> None:
        """Take note of how long a step's tokens took. Call this before `Scheduler.stepped`."""
        if step.ended_s - step.began_s < _MEASURABLE_S:  # which spares a quick stream the sum
            return
        tokens = sum(it.computed - self._scheduler.running(it.lane).computed for it in step.lanes)
        if tokens >= _MEASURABLE_TOKENS:
            self._token_s = _smoothed(self._token_s, (step.ended_s - step.began_s) / tokens)

    def worth_reading(self, job: Job, cached: int) -> int:
        """Return how many of a job's tokens to have from disk, or 0. Memory has `cached`."""
        if len(job.reusable) < cached + _LEAST_GAIN_TOKENS:
            return 0
        entries = self._entries(job, 0 if self._info.state else cached, len(job.reusable))
        length = entries[-1].piece.length if entries else 0
        gain = length - cached
        return length if gain >= _LEAST_GAIN_TOKENS and self._beats(entries, gain) else 0

    async def read(self, lane: Lane) -> None:
        """Read as much of a lane as can be had, and tell the scheduler how much that was."""
        entries, done = self._entries(lane.job, lane.computed, lane.reading_to), 0
        with suppress(TimeoutError):
            while done < len(entries) and self._scheduler.holds_lane(lane):
                batch, rest = entries[done : done + _FILES_AT_ONCE], entries[done:]
                async with self._turn:
                    is_worthwhile = self._beats(rest, self._gain(lane, len(rest)))
                    done += (count := await self._read_batch(lane, batch) if is_worthwhile else 0)
                if count < len(batch):
                    break
        length = entries[done - 1].piece.length if done else lane.computed
        is_whole = done == len(entries) and length == lane.reading_to
        self._scheduler.read_ended(lane, length if is_whole or not self._info.state else 0)

    def _gain(self, lane: Lane, entries_left: int) -> int:
        """Return the tokens that a lane must compute if the rest of its read is given up."""
        return lane.reading_to if self._info.state else entries_left * self._info.page_tokens

    async def _read_batch(self, lane: Lane, batch: list[Entry]) -> int:
        """Read some entries, and return how many could be. Raise TimeoutError if the disk hangs."""
        copy = partial(self._copier.copy, "read", lane.number, batch)
        try:
            copied = await asyncio.wait_for(self._cache.read(batch, copy), self._patience_s)
        except TimeoutError:
            log.warning("computing a prompt again, since the disk cache does not answer")
            self._byte_s, self._measured_s = self._patience_s, time.monotonic()
            raise
        if size_bytes := sum(entry.size_bytes for entry in batch[: copied.count]):
            self._byte_s = _smoothed(self._known_byte_s(), copied.seconds / size_bytes)
            self._measured_s = time.monotonic()
        return copied.count

    def _entries(self, job: Job, start: int, end: int) -> list[Entry]:
        """Return the entries for a job's tokens up to `end`, from the page that `start` is in."""
        first = first_hash(self._info, job.cache_domain)
        found = self._cache.index.find(self._info, first, job.reusable[:end])
        return found[start // self._info.page_tokens :]

    def _beats(self, entries: list[Entry], tokens: int) -> bool:
        """Return whether reading some entries is as fast as computing so many tokens."""
        reading_s = self._known_byte_s() * sum(entry.size_bytes for entry in entries)
        return reading_s <= tokens * (self._token_s or self._patience_s)

    def _known_byte_s(self) -> float:
        """Return the seconds that a byte takes to read, or 0 if that was not measured lately."""
        return self._byte_s * (time.monotonic() - self._measured_s < _READ_RATE_LIFE_S)


def _smoothed(estimate: float, measured: float) -> float:
    """Return an estimate moved towards a new measure, or that measure if it is the first."""
    return estimate + _SMOOTHING * (measured - estimate) if estimate else measured
