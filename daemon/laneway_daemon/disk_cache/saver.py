"""A saver writes one worker's sequences to the disk cache, behind the worker's steps."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from laneway_abi.processes.copies import CHECKSUM_BYTES, MAGIC, Piece
from laneway_abi.processes.plans import EngineInfo
from laneway_daemon.disk_cache.cache import DiskCache
from laneway_daemon.disk_cache.copier_link import CopierLink
from laneway_daemon.disk_cache.entries import NAME_BYTES, NO_PARENT, Entry, on_disk, state_name
from laneway_daemon.scheduler.lane_table import LaneTable
from laneway_daemon.scheduler.page_accounts import KVSequence
from laneway_daemon.scheduler.unsaved import LEAST_TOKENS, Unsaved

_BUSY_SHARE = 1 / 100  # of the time goes to writing, while the worker's cores compute
_FILE_S = 0.003  # about what a file costs the steps besides its copying, as threads wake for it
# A state is large, so one is saved only this many tokens after the last: likely ones, and others.
_STATE_GAPS = {True: 64, False: 1024}
_PAGES_AT_ONCE = 4  # of a sequence that is still growing


class Saver:
    """This works through a `LaneTable`'s `unsaved` sequences, one file at a time.

    It holds no page, so the scheduler may evict whatever it likes. The copier then finds the piece
    gone, and that is all. `is_busy` tells whether the cores are computing, and `is_sound` whether
    the worker's weights are still those of its fingerprint.
    """

    def __init__(
        self,
        cache: DiskCache,
        copier: CopierLink,
        lane_table: LaneTable,
        info: EngineInfo,
        is_busy: Callable[[], bool],
        is_sound: Callable[[], bool],
    ) -> None:
        self._cache, self._copier, self._table, self._info = cache, copier, lane_table, info
        self._is_busy, self._is_sound = is_busy, is_sound
        self._rested_s = 0.0  # when it may write again beside a step
        self._woken, self._caught_up = asyncio.Event(), asyncio.Event()
        self._tick_ended = asyncio.Event()

    def wake(self) -> None:
        """Take note that a tick has ended, so that there may be more to save or time to do it."""
        self._tick_ended.set()
        if self._table.unsaved:
            self._caught_up.clear()
            self._woken.set()

    async def catch_up(self) -> None:
        """Wait until all that can be saved now has been."""
        self.wake()
        if self._table.unsaved:
            await self._caught_up.wait()

    def give_up(self) -> None:
        """Release whoever waits to catch up, since the worker has ended."""
        self._caught_up.set()

    async def run(self) -> None:
        """Save sequences as they come, until cancelled."""
        while await self._woken.wait():
            self._woken.clear()
            for sequence, unsaved in list(self._table.unsaved.items()):
                if await self._save(sequence, unsaved) and self._is_wanted(sequence, unsaved):
                    del self._table.unsaved[sequence]
            if not self._woken.is_set():
                self._caught_up.set()

    def _is_wanted(self, sequence: KVSequence, unsaved: Unsaved) -> bool:
        """Return whether a sequence is still there, and still to be saved for the same request."""
        return self._table.unsaved.get(sequence) is unsaved

    async def _save(self, sequence: KVSequence, unsaved: Unsaved) -> bool:
        """Write what the disk lacks of a sequence, and return whether that is the end of it."""
        if not self._is_wanted(sequence, unsaved) or not self._cache.accepts(unsaved):
            return True
        length = min(len(sequence.tokens), unsaved.length)
        is_final = length == unsaved.length or self._table.prefix_cache.is_idle(sequence)
        new_pages = (length - unsaved.saved) // self._info.page_tokens
        if length < LEAST_TOKENS or not (is_final or new_pages >= _PAGES_AT_ONCE):
            return is_final
        index, chain = self._cache.index.entries, self._chain(sequence, length, unsaved)
        if stored := [index[it.piece.name] for it in chain if it.piece.name in index]:
            self._cache.use(stored, unsaved)
        for entry in chain[len(stored) :]:
            if entry.piece.length <= unsaved.saved and not entry.piece.is_state:
                return True  # it was evicted, and to write it again would only evict another
            await self._rest()
            if not (self._is_wanted(sequence, unsaved) and self._cache.accepts(unsaved)):
                return True
            if not self._is_sound():
                return True
            has_parent = entry.parent == NO_PARENT or entry.parent in index
            if entry.piece.name in index or not has_parent:
                return False  # another worker is at it, or its start has gone
            copy = partial(self._copier.copy, "write", sequence.number, [entry])
            if not (copied := await self._cache.write(entry, unsaved, copy)):
                return True
            self._rested_s = time.monotonic() + (copied.cpu_seconds + _FILE_S) / _BUSY_SHARE
            if not copied.count:
                return False  # the worker may not have had the plan that makes this sequence yet
            unsaved.saved = entry.piece.length
        unsaved.saved = length - length % self._info.page_tokens
        return is_final

    def _chain(self, sequence: KVSequence, length: int, unsaved: Unsaved) -> list[Entry]:
        """Return new entries for a sequence's first `length` tokens, each after its parent.

        If their state lies too close after the last on disk, return the entries that lead to that.
        """
        info, tokens = self._info, sequence.tokens[:length]
        size, hashes = info.page_tokens, self._table.prefix_cache.hashes(sequence)
        if info.state:
            found = self._cache.index.find(info, hashes[0], tokens)
            if length - (found[-1].piece.length if found else 0) < _STATE_GAPS[unsaved.is_likely]:
                return found
        pages, chain, parent = length // size, [], NO_PARENT
        for count in range(1, pages + 1):
            piece = Piece(hashes[count][:NAME_BYTES], count * size)
            chain.append(Entry(piece, parent, self._room(1)))
            parent = piece.name
        if info.state:
            piece = Piece(state_name(hashes[pages], tokens[pages * size :]), length, is_state=True)
            chain.append(Entry(piece, parent, self._room(1 + info.state.at_rest(pages + 1))))
        return chain

    def _room(self, pages: int) -> int:
        """Return the most room on disk that a piece of so many pages takes."""
        page_bytes = self._info.kv_bytes // self._info.pages
        return on_disk(len(MAGIC) + pages * page_bytes + CHECKSUM_BYTES)

    async def _rest(self) -> None:
        """Wait until the cores are idle, or the last write has been made up for."""
        while self._is_busy() and (left_s := self._rested_s - time.monotonic()) > 0:
            self._tick_ended.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._tick_ended.wait(), left_s)
