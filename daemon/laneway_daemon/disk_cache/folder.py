"""The disk cache's files lie in one private folder, which one daemon at a time may use."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from laneway_daemon.disk_cache.entries import Entry

FOLDER_NAME = "prompts-v1"
_UNFINISHED = ".part"
_MOST_LEFT_FREE_BYTES = 2**30  # or a hundredth of the file system, for conversations and the like


class Folder:
    """This creates, opens, renames and deletes the entries' files. Only one thread may call it.

    Every call may block, or raise OSError. A file that cannot be deleted is remembered, and no new
    one is made until it is gone, so that the bound on the size holds.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[Entry, str] = {}  # each one's name as it is now
        self._doomed: list[str] = []
        self._lock: int | None = None

    def take(self) -> tuple[list[Entry], int]:
        """Lock the folder, and return its entries and the number of strange files that it had."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        status = os.fstat(self._lock)
        if status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:
            os.fchmod(self._lock, 0o700)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EBUSY, "another daemon is using it") from None
        names, strange = set(), 0
        for file in list(os.scandir(self.path)):
            status = file.stat(follow_symlinks=False)
            entry = Entry.from_file(file.name, status.st_size, status.st_mtime)
            if entry and stat.S_ISREG(status.st_mode) and entry.piece.name not in names:
                names.add(entry.piece.name)
                self._files[entry] = file.name
            elif not stat.S_ISDIR(status.st_mode):
                self._doomed.append(file.name)
                strange += not file.name.endswith(_UNFINISHED)
        with suppress(OSError):  # a folder that is read-only can still be read
            self.delete([])
        return list(self._files), strange

    def release(self) -> None:
        """Unlock the folder."""
        if self._lock is not None:
            os.close(self._lock)
        self._lock, self._files, self._doomed = None, {}, []

    def open(self, entries: list[Entry]) -> tuple[list[FileIO], str]:
        """Open entries' files until one fails, and return them with any problem.

        Linux starts to read them all at once.
        """
        files: list[FileIO] = []
        for entry in entries:
            if entry not in self._files:  # it has just been evicted
                break
            try:
                file = FileIO(self.path / self._files[entry], opener=_open_privately)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
            except OSError as error:
                return files, error.strerror or str(error)
            files.append(file)
        return files, ""

    def create(self, entry: Entry) -> FileIO:
        """Create and return the file for an entry, under a name that marks it as unfinished."""
        self.delete([])
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # people do delete caches
        usage = shutil.disk_usage(self.path)
        if usage.free - entry.size_bytes < min(usage.total // 100, _MOST_LEFT_FREE_BYTES):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        name = entry.piece.name.hex() + _UNFINISHED
        file = FileIO(self.path / name, "x", opener=_open_privately)
        self._files[entry] = name
        return file

    def rename(self, names: dict[Entry, str]) -> None:
        """Give these entries' files new names."""
        for entry, name in names.items():
            if entry in self._files:
                with suppress(FileNotFoundError):  # the read that misses it will say so
                    (self.path / self._files[entry]).rename(self.path / name)
                self._files[entry] = name

    def touch(self, entry: Entry) -> None:
        """Record the time of an entry's use, as that of its file."""
        if entry in self._files:
            os.utime(self.path / self._files[entry])

    def delete(self, entries: Iterable[Entry]) -> None:
        """Delete these entries' files, and any that could not be deleted before."""
        self._doomed += (self._files.pop(entry) for entry in entries if entry in self._files)
        while self._doomed:  # from the last, so that a kill leaves no page without its parent
            with suppress(FileNotFoundError, IsADirectoryError):
                (self.path / self._doomed[-1]).unlink()
            self._doomed.pop()


def _open_privately(path: str, flags: int) -> int:
    """Open a file that only this user may read. It follows no link, and waits for no pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
