"""Processes that share files keep out of each other's way by advisory locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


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
