"""The copier is a worker's thread that moves sequences to and from the disk cache's files.

It opens nothing, since the daemon sends it each file. Bytes pass through a buffer of its own, so no
step ever waits for the disk, and nothing reaches a page before its checksum is found right.
"""

import os
import threading
import time
import traceback
from collections.abc import Iterator

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from laneway_abi.processes.copies import CHECKSUM_BYTES, MAGIC, Copied, Copy, Piece
from laneway_abi.protocol.wire import Wire
from laneway_engine.native.sequences import Sequences

Bytes = NDArray[np.uint8]


class _Damaged(Exception):
    """A file is not what was written under its name."""


class Copier:
    """This carries out the daemon's `Copy` orders, one at a time, beside the worker's steps."""

    def __init__(self, sequences: Sequences, wire: Wire) -> None:
        self._sequences, self._wire = sequences, wire

    def start(self) -> None:
        """Serve orders on a thread until the worker ends."""
        threading.Thread(target=self._serve, name="copier", daemon=True).start()

    def _serve(self) -> None:
        """Answer each order. An internal error ends the worker, which the daemon then replaces."""
        try:
            for fields in self._wire:
                self._wire.send(self._copy(msgspec.convert(fields, Copy)))
        except ConnectionError:
            pass
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def _copy(self, order: Copy) -> Copied:
        """Copy an order's pieces until one fails, and close all their files."""
        sequences, reads = self._sequences, order.way == "read"
        if reads:  # the order may have overtaken the plan that reserves its sequence
            with sequences.filling:
                sequences.filling.wait_for(lambda: sequences.last_reserved >= order.sequence)
        fds = [self._wire.take_fd() for _ in order.pieces]
        began, cpu_began, count, problem = time.monotonic(), time.thread_time(), 0, ""
        try:
            for piece, fd in zip(order.pieces, fds, strict=True):
                if not (self._read if reads else self._write)(order.sequence, piece, fd):
                    break
                count += 1
        except _Damaged:
            problem = "it is damaged"
        except OSError as error:
            problem = error.strerror or str(error)
        finally:
            for fd in fds:
                os.close(fd)
        return Copied(count, problem, time.monotonic() - began, time.thread_time() - cpu_began)

    def _write(self, sequence: int, piece: Piece, fd: int) -> bool:
        """Write a piece to a file, or return False if the sequence does not hold it."""
        if not self._sequences.holds(sequence, piece):
            return False
        cells = self._sequences.cells(sequence, piece)
        content = _room_for(cells)
        for cell, part in zip(cells, _parts(content, cells), strict=True):
            np.copyto(part, cell)
        if not self._sequences.holds(sequence, piece):
            return False
        with open(fd, "wb", closefd=False) as file:
            file.writelines([MAGIC, content.data, _checksum(piece, content)])
        return True

    def _read(self, sequence: int, piece: Piece, fd: int) -> bool:
        """Read a piece from a file, or return False if the sequence no longer has room for it."""
        cells = self._sequences.cells(sequence, piece)
        if not self._sequences.holds(sequence, piece):
            return False
        content = _room_for(cells)
        with open(fd, "rb", closefd=False) as file:
            if (
                file.read(len(MAGIC)) != MAGIC
                or file.readinto(content.data) != content.size
                or file.read(CHECKSUM_BYTES + 1) != _checksum(piece, content)
            ):
                raise _Damaged
        with self._sequences.filling:
            if not self._sequences.holds(sequence, piece):
                return False
            for cell, part in zip(cells, _parts(content, cells), strict=True):
                np.copyto(cell, part)
        return True


def _room_for(cells: list[Bytes]) -> Bytes:
    """Return a buffer with room for all the cells."""
    return np.empty(sum(cell.size for cell in cells), np.uint8)


def _parts(content: Bytes, cells: list[Bytes]) -> Iterator[Bytes]:
    """Yield the part of a buffer that stands for each cell, in the cell's shape."""
    for cell in cells:
        yield content[: cell.size].reshape(cell.shape)
        content = content[cell.size :]


def _checksum(piece: Piece, content: Bytes) -> bytes:
    """Return the checksum with which a piece's file ends."""
    checksum = xxhash.xxh3_128(msgspec.msgpack.encode(piece) + MAGIC)
    checksum.update(content.data)
    return checksum.digest()
