"""All of a daemon's workers share one disk cache, within one bound on its size."""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

from laneway_abi.errors import Unavailable
from laneway_abi.processes.copies import Copied
from laneway_abi.protocol.records import FreedFile
from laneway_abi.quantities import format_bytes
from laneway_daemon.disk_cache.entries import ANYONE, Entry, on_disk
from laneway_daemon.disk_cache.folder import FOLDER_NAME, Folder
from laneway_daemon.disk_cache.index import DiskIndex
from laneway_daemon.scheduler.prefix_cache import PRIORITY_WEIGHTS
from laneway_daemon.scheduler.unsaved import Unsaved

log = logging.getLogger("laneway")

P = ParamSpec("P")
T = TypeVar("T")

# This has a worker's copier read or write the files that it is given.
CopyFiles = Callable[[list[int]], Awaitable[Copied]]

_MOST_FORGOTTEN = 4096


class DiskCache:
    """This keeps the index and the folder in step. Each worker's `Reader` and `Saver` use it.

    The index changes at once, and the files follow in the same order on one thread. An entry's room
    is counted, and made, before its file is created.
    """

    def __init__(self, cache_dir: Path, limit_bytes: int) -> None:
        self.index = DiskIndex(0)  # it is off until the folder has been taken
        self._folder, self._limit_bytes = Folder(cache_dir / FOLDER_NAME), limit_bytes
        self._thread = ThreadPoolExecutor(1, "disk cache")
        self._opening = asyncio.create_task(self._open())
        self._borrowing = asyncio.Lock()
        self._write_problem = ""
        # Requests that came before these times, by conversation or "" for all, save nothing more.
        self._forgotten_s: dict[str, float] = {}

    async def is_on(self) -> bool:
        """Wait until the folder has been read, and return whether the disk cache is in use."""
        await asyncio.shield(self._opening)
        return self.index.limit_bytes > 0

    async def close(self) -> None:
        """Wait for the changes to files that are under way, and give up the folder."""
        if await self.is_on():
            await self._run(self._folder.release)
        self._thread.shutdown(wait=False)

    def accepts(self, unsaved: Unsaved) -> bool:
        """Return False if what a request computed has been deleted since the request came."""
        names = "", unsaved.conversation
        return all(unsaved.arrived_s > self._forgotten_s.get(name, -math.inf) for name in names)

    def use(self, entries: list[Entry], unsaved: Unsaved) -> None:
        """Record that a request has used a prefix, which is these entries."""
        now_s = time.time()
        changed = [entry for entry in entries if _use(entry, unsaved, now_s) and entry.is_written]
        self._thread.submit(self._folder.rename, {it: it.file_name for it in changed})
        self._thread.submit(self._folder.touch, entries[-1])

    async def read(self, entries: list[Entry], copy: CopyFiles) -> Copied:
        """Have entries read until one fails. That one is deleted, with all that follow from it."""
        files, problem = await self._run(self._folder.open, entries)
        with ExitStack() as stack:
            copied = await copy([stack.enter_context(file).fileno() for file in files])
        problem = copied.problem or problem * (copied.count == len(files))
        if problem and (bad := entries[copied.count]) in self.index:
            log.warning(
                "computing part of a prompt again, since the disk cache cannot read %s: %s",
                bad.piece.name.hex(),
                problem,
            )
            self._delete(self.index.remove(bad))
        return copied

    async def write(self, entry: Entry, unsaved: Unsaved, copy: CopyFiles) -> Copied | None:
        """Add an entry and have it written. Return None if there is no room, or the disk fails."""
        _use(entry, unsaved, now_s := time.time())
        self.index.add(entry)
        try:
            self._delete(self.index.evict(now_s, entry))
            if self.index.size_bytes > self.index.limit_bytes:
                return None
            with await self._run(self._folder.create, entry) as file:
                copied, size_bytes = await copy([file.fileno()]), os.fstat(file.fileno()).st_size
            if copied.problem:
                raise OSError(0, copied.problem)
            if copied.count and entry in self.index:
                await self._run(self._folder.rename, {entry: entry.file_name})
            if copied.count and entry in self.index:
                self.index.resize(entry, on_disk(size_bytes))
                entry.is_written, self._write_problem = True, ""
            return copied
        except OSError as error:
            if not self._write_problem:
                log.warning("cannot write to %s: %s", self._folder.path, error.strerror)
            self._write_problem = str(error)
            return None
        finally:
            if not entry.is_written:
                self._delete([entry, *self.index.remove(entry)])

    async def forget(self, conversation: str) -> None:
        """Delete what only one conversation has used. A failure is only logged."""
        self._note_forgotten(conversation)
        try:
            async with self._held() as index:
                used = [entry for entry in index.entries.values() if conversation in entry.users]
                for entry in used:
                    entry.users -= {conversation}
                gone = [each for it in used if not it.users for each in index.remove(it)]
                await self._run(self._folder.delete, gone)
                names = {it: it.file_name for it in used if it in index and it.is_written}
                await self._run(self._folder.rename, names)
        except OSError as error:
            log.warning("cannot delete from %s: %s", self._folder.path, error.strerror)

    async def empty(self, *, dry_run: bool) -> list[FreedFile]:
        """Delete every entry, and return the folder with the room that this frees, if any."""
        try:
            async with self._held() as index:
                freed = [FreedFile(str(self._folder.path), index.size_bytes)] * bool(index.entries)
                if not dry_run:
                    self._note_forgotten("")
                    gone = [each for it in [*index.entries.values()] for each in index.remove(it)]
                    await self._run(self._folder.delete, gone)
                return freed
        except OSError as error:
            raise Unavailable(f"cannot empty {self._folder.path}: {error.strerror}") from None

    async def _open(self) -> None:
        """Take the folder if the disk cache is wanted, and bring it within the bound."""
        if not self._limit_bytes:
            return
        try:
            self.index = await self._run(self._load, self._limit_bytes)
        except OSError as error:
            log.warning("the disk cache in %s is off: %s", self._folder.path, error.strerror)
            return
        self._delete(self.index.evict(time.time()))
        size, limit = map(format_bytes, (self.index.size_bytes, self._limit_bytes))
        log.info("the disk cache in %s holds %s of %s", self._folder.path, size, limit)

    def _load(self, limit_bytes: int) -> DiskIndex:
        """Take the folder, delete what is of no use, and return an index of the rest."""
        try:
            found, strange = self._folder.take()
        except OSError:
            self._folder.release()
            raise
        index = DiskIndex(limit_bytes)
        orphans = index.load(found)
        if count := strange + len(orphans):
            log.warning("deleting %d files of the disk cache that are foreign or cut off", count)
        with suppress(OSError):
            self._folder.delete(orphans)
        return index

    @asynccontextmanager
    async def _held(self) -> AsyncIterator[DiskIndex]:
        """Yield the index. While the disk cache is off, it is of what an earlier daemon left."""
        if await self.is_on() or not self._folder.path.exists():
            yield self.index
            return
        async with self._borrowing:
            try:
                yield await self._run(self._load, 0)
            finally:
                await self._run(self._folder.release)

    def _note_forgotten(self, conversation: str) -> None:
        """Keep the requests that have come so far, of a conversation or of all, from saving."""
        if len(self._forgotten_s) >= _MOST_FORGOTTEN:
            self._forgotten_s, conversation = {}, ""
        self._forgotten_s[conversation] = time.monotonic()

    def _delete(self, entries: list[Entry]) -> None:
        """Have files deleted, before any that is created later."""
        if entries:
            self._thread.submit(self._folder.delete, entries)

    def _run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        """Do some work on the folder's thread. It is done even if the caller is cancelled."""
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(work, *args, **kwargs)))


def _use(entry: Entry, unsaved: Unsaved, now_s: float) -> bool:
    """Record a request's use of an entry, and return whether its file must be renamed."""
    return entry.use(unsaved.conversation or ANYONE, PRIORITY_WEIGHTS[unsaved.priority], now_s)
