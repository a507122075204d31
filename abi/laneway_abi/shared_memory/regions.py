"""Rings and signals live in a region: nameless POSIX shared memory, or one process's own bytes."""

import mmap
import os
import secrets
from typing import NamedTuple

import numpy as np
import posix_ipc

from laneway_abi.errors import Overloaded


class Region:
    """A region keeps a buffer at a fixed `address`, for a ring or the `Signals` to live in.

    The buffer is mapped shared memory, or this process's own bytes. It is freed when the last
    reference to it goes.
    """

    def __init__(self, buffer: mmap.mmap | bytearray) -> None:
        self._bytes = np.frombuffer(buffer, np.uint8)
        self.address: int = self._bytes.ctypes.data
        self.size = len(buffer)
        self.writable: bool = self._bytes.flags.writeable

    @classmethod
    def private(cls, size: int) -> "Region":
        """Return a zeroed region that only this process sees."""
        return cls(bytearray(size))

    @classmethod
    def shared(cls, fd: int, *, writable: bool) -> "Region":
        """Map the whole of a shared memory object. The caller may then close `fd`."""
        return cls(mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ))


class Segment(NamedTuple):
    """This pair holds a writable and a read-only file descriptor of one shared memory object.

    `create_segment` makes it. The object lives for as long as any process holds or maps either.
    """

    write_fd: int
    read_fd: int

    def close(self) -> None:
        """Close both descriptors."""
        os.close(self.write_fd)
        os.close(self.read_fd)


def create_segment(size: int) -> Segment:
    """Create `size` bytes of nameless shared memory, or raise `Overloaded`.

    All of it is reserved at once, so that a small /dev/shm is an error here and not a SIGBUS later.
    """
    name = f"/laneway-{secrets.token_hex(8)}"
    fds: list[int] = []
    try:
        fds.append(posix_ipc.SharedMemory(name, posix_ipc.O_CREX, mode=0o600).fd)
        try:
            fds.append(posix_ipc.SharedMemory(name, read_only=True).fd)
        finally:
            posix_ipc.unlink_shared_memory(name)
        os.fchmod(fds[0], 0)  # or a reader could reopen its descriptor for writing through /proc
        os.posix_fallocate(fds[0], 0, size)
    except (OSError, posix_ipc.Error) as error:
        for fd in fds:
            os.close(fd)
        raise Overloaded(
            f"cannot reserve {size:,} bytes of shared memory ({error}); make room in /dev/shm"
        ) from error
    return Segment(*fds)
