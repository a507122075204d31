"""Processes that share files keep out of each other's way by advisory locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from laneway_abi.processes import claims


@contextmanager
def lock_if_free(path: Path) -> Iterator[bool]:
    """Lock a file for this process alone, and yield whether it is there and no other holds it."""
    with ExitStack() as stack:
        is_free = False
        with suppress(OSError):
            file = stack.enter_context(path.open("rb"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = True
            except OSError as error:  # NFS gives such a lock only to a writer
                is_free = not isinstance(error, BlockingIOError)
        yield is_free


@contextmanager
def cleaning_lock(cache_dir: Path, how: int) -> Iterator[None]:
    """Wait for the lock that a packer holds alone while it deletes, and hold it as `how` says.

    A model is claimed before it is prepared. So a cleaner either has seen that claim, or has
    finished by the time that the packer of that model gets this lock.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, fd := os.open(cache_dir / claims.FOLDER, os.O_RDONLY))
            fcntl.flock(fd, how)
        yield


def is_in_use(path: Path) -> bool:
    """Return whether some daemon holds a file to serve it, or might, since it cannot be opened."""
    with lock_if_free(path) as is_free:
        return not is_free and path.exists()


def write_whole(path: Path, data: bytes) -> None:
    """Write a small file in such a way that no reader sees a part of it."""
    scratch = path.with_suffix(f".{os.getpid()}.scratch")
    try:
        scratch.write_bytes(data)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
