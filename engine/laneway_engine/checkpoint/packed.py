"""A packed-weights file holds a checkpoint's tensors in the form that the kernels read.

The file is a preamble, then arrays that each start on a cache line, and then the `Table` that
describes them. FORMAT_VERSION is part of the file's name too, so a release with another layout
packs a file of its own and leaves this one be.
"""

import hashlib
import mmap
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from laneway_engine.checkpoint.layout import ARRAYS_OFFSET, Extent, Layout, Table
from laneway_engine.contract import LoadError
from laneway_engine.huge_pages import ask_for_huge_pages
from laneway_engine.models.operations import Matrix

FORMAT_VERSION = 2
_MAGIC = b"LANEWAYW"
_PREAMBLE = struct.Struct("<8sQQQ32s")  # magic, version, the table's offset and size, digest
_HASHED_PIECE_BYTES = 2**22


def preamble(layout: Layout, digest: bytes) -> bytes:
    """Return the bytes that open a packed file whose `content_digest` is `digest`."""
    table = (layout.table_offset, len(layout.table_json))
    return _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, *table, digest)


def content_digest(fd: int, layout: Layout) -> bytes:
    """Read all of a packed file that follows its preamble, and return its hash.

    That is the SHA-256 of the SHA-256 of each piece, so that all the cores can share the work.
    """

    def hash_piece(offset: int) -> bytes:
        """Return the hash of the piece of the file that starts at `offset`."""
        return hashlib.sha256(os.pread(fd, _HASHED_PIECE_BYTES, offset)).digest()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        pieces = threads.map(hash_piece, range(ARRAYS_OFFSET, layout.size, _HASHED_PIECE_BYTES))
        digest = hashlib.sha256(b"".join(pieces)).digest()
    for extent in layout.lookup_only_extents:
        os.posix_fadvise(fd, *extent, os.POSIX_FADV_DONTNEED)
    return digest


class PackedWeights:
    """This maps a packed-weights file read-only, and gives the address of each array in it.

    The native engine computes straight from the mapping, so workers share one copy. The constructor
    raises LoadError if the file is cut short or in another format. `context` is as for `graph_for`.
    """

    def __init__(self, file: BinaryIO, context: int | None = None) -> None:
        try:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            magic, version, table_offset, table_bytes, digest = _PREAMBLE.unpack_from(self._map)
            if (magic, version) != (_MAGIC, FORMAT_VERSION):
                raise ValueError(f"it is not in format {FORMAT_VERSION}")
            if len(self._map) != (size := table_offset + table_bytes):
                raise ValueError(f"it has {len(self._map):,} of its {size:,} bytes")
            self.layout = Layout(msgspec.json.decode(self._map[table_offset:], type=Table), context)
            if self.layout.table_offset != table_offset:
                raise ValueError("its table does not describe its arrays")
        except (OSError, ValueError, KeyError, struct.error, msgspec.DecodeError) as error:
            raise LoadError(f"cannot use the packed weights: {error}") from None
        self.digest: str = digest.hex()

    @classmethod
    def open(cls, path: Path, context: int | None = None) -> Self:
        """Map the packed file at `path`, or raise OSError or LoadError if it is not usable."""
        with path.open("rb") as file:
            return cls(file, context)

    @cached_property
    def _base(self) -> int:
        """Return the address at which the file is mapped."""
        import numpy as np  # only a worker needs addresses

        return int(np.frombuffer(self._map, np.uint8).ctypes.data)

    def advise(self, *, experts_fit: bool = True) -> None:
        """Ask Linux not to read ahead in lookup-only embeddings, and for huge pages elsewhere.

        Unless all the `experts_fit` in memory, each is left on disk until it is used.
        """
        start, end = 0, len(self._map) if experts_fit else self.layout.experts_extent.offset
        for offset, size in [*self.layout.lookup_only_extents, Extent(end, 0)]:
            if size:
                self._map.madvise(mmap.MADV_RANDOM, offset, size)
            ask_for_huge_pages(self._map, start, offset)
            start = offset + size

    def bias(self, matrix: Matrix) -> bytes:
        """Return the float32 bias of a graph's dense matrix, which must have one."""
        parts = [segment.matrix for segment in self.layout.segments[matrix]]
        starts = [self.layout.extents[part.name, "bias"].offset for part in parts]
        return b"".join(
            self._map[at : at + 4 * p.rows] for at, p in zip(starts, parts, strict=True)
        )

    def address(self, name: str, part: str) -> int | None:
        """Return the address of a tensor's array, such as its "gains", or None if it is empty."""
        extent = self.layout.extents[name, part]
        return self._base + extent.offset if extent.size else None
