"""A file that is held open is watched here for writes to its contents.

Its size and modification time show a write from before any reader can see the new bytes, but a
program may set the time back afterwards, so inotify remembers the write too. The change time is of
no use: it also moves when a file is deleted, renamed, linked or given other permissions.
"""

import ctypes
import os
import struct
from collections.abc import Mapping
from contextlib import suppress

_IN_MODIFY = 2
_EVENT = struct.Struct("iIII")  # the watch, what happened, and two fields that are 0 for a file
_libc = ctypes.CDLL(None)


class OverwriteWatch:
    """This tells whether any of some open files has been written to or cut since it was made.

    Asking takes microseconds. If the user's inotify limits are used up, only sizes and times count.
    """

    def __init__(self, files: Mapping[int, str]) -> None:
        """Start to watch the files, which are given as paths by their open descriptors."""
        self._files, self._stamps = files, {fd: _stamp(fd) for fd in files}
        self._overwritten: str | None = None
        self._inotify: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if files else -1
        self._watches = {
            _libc.inotify_add_watch(self._inotify, b"/proc/self/fd/%d" % fd, _IN_MODIFY): path
            for fd, path in files.items()
        }

    def overwritten(self) -> str | None:
        """Return the path of a file that has been written to, or None. It never forgets one."""
        self._overwritten = self._overwritten or self._find_new_stamp() or self._find_write()
        return self._overwritten

    def close(self) -> None:
        """Stop watching. The files stay open."""
        if self._inotify >= 0:
            os.close(self._inotify)
        self._inotify, self._files = -1, {}

    def _find_new_stamp(self) -> str | None:
        """Return the path of a file whose size or modification time has changed, or None."""
        changed = (path for fd, path in self._files.items() if _stamp(fd) != self._stamps[fd])
        return next(changed, None)

    def _find_write(self) -> str | None:
        """Return the path of a file for which inotify has reported a write, or None."""
        with suppress(BlockingIOError):
            while self._inotify >= 0:
                watch, happened, _, _ = _EVENT.unpack(os.read(self._inotify, _EVENT.size))
                if happened & _IN_MODIFY:
                    return self._watches[watch]
        return None


def _stamp(fd: int) -> tuple[int, int]:
    """Return an open file's size in bytes, and its modification time in nanoseconds."""
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns
