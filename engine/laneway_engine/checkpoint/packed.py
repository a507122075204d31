"""A packed-weights file holds a checkpoint's tensors in the form that the kernels read.

The file is a preamble, the checkpoint's config as JSON, and then the arrays that the config's graph
implies, each on a cache line. FORMAT_VERSION is part of the file's name too, so a release with
another layout packs a file of its own and leaves this one be.
"""

import json
import mmap
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from laneway_abi.model_spec import WeightType
from laneway_engine.contract import LoadError
from laneway_engine.huge_pages import ask_for_huge_pages
from laneway_engine.kernels.binding import packed_sizes, round_up_to_strips
from laneway_engine.models import graph_for
from laneway_engine.models.graph import Graph, Matrix

FORMAT_VERSION = 1
_MAGIC = b"LANEWAYW"
_PREAMBLE = struct.Struct("<8sI4sQ32s")  # magic, version, weight type, config bytes, digest
_ALIGNMENT = 64


class Extent(NamedTuple):
    """An extent is the offset and size, in bytes, of a range of a packed-weights file."""

    offset: int
    size: int


class Layout:
    """A layout computes where each array lies in a packed-weights file, from a model's config.

    The packer writes by it and `PackedWeights` reads by it. `extents` is keyed by tensor name and
    part. A matrix has the parts "words" (its packed weights), "scales", "gains" and "bias", and a
    vector has only "values".
    """

    def __init__(self, config: dict[str, Any], weight_type: WeightType) -> None:
        self.graph: Graph = graph_for(config)
        self.weight_type = weight_type
        self.config_json = json.dumps(config, sort_keys=True).encode()
        self.extents: dict[tuple[str, str], Extent] = {}
        self.size = _PREAMBLE.size + len(self.config_json)
        for name, part, size in self._array_sizes():
            offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
            self.extents[name, part] = Extent(offset, size)
            self.size = offset + size

    def _array_sizes(self) -> Iterator[tuple[str, str, int]]:
        """Yield the `extents` key (name and part) and byte size of every array, in file order.

        Arrays of one kind lie together, so a kernel that reads ahead runs on into the next matrix.
        """
        for vector in self.graph.vectors:
            yield vector.name, "values", 4 * vector.width
        for part in ("bias", "gains", "scales", "words"):
            for matrix in self.graph.matrices:
                rows = round_up_to_strips(matrix.rows)
                words, scales = packed_sizes(rows, matrix.columns, self.type_of(matrix))
                sizes = {
                    "bias": 4 * rows * matrix.bias,
                    "gains": 4 * matrix.columns * bool(scales),
                    "scales": 2 * scales,
                    "words": 4 * words,
                }
                yield matrix.name, part, sizes[part]

    @property
    def lookup_only_extents(self) -> list[Extent]:
        """Return the file's byte ranges of embedding tables that are not also the output head.

        A step reads only a few rows of those, so they may stay on disk. The ranges are sorted, and
        trimmed to whole pages of memory.
        """
        extents = []
        for matrix in set(self.graph.matrices) - set(self.graph.multiplied_matrices):
            for part in ("scales", "words"):
                offset, size = self.extents[matrix.name, part]
                start = offset + -offset % mmap.PAGESIZE
                if (pages := (offset + size - start) // mmap.PAGESIZE) > 0:
                    extents.append(Extent(start, pages * mmap.PAGESIZE))
        return sorted(extents)

    @property
    def resident_bytes(self) -> int:
        """Return the bytes that serving keeps in memory: the file less `lookup_only_extents`."""
        return self.size - sum(extent.size for extent in self.lookup_only_extents)

    def type_of(self, matrix: Matrix) -> WeightType:
        """Return a matrix's packed type, which is q8 for a q4 model's embedding and output head."""
        return "q8" if matrix.sensitive and self.weight_type == "q4" else self.weight_type

    def header(self, digest: bytes) -> bytes:
        """Return the bytes that open the file: the preamble and the config."""
        fields = (_MAGIC, FORMAT_VERSION, self.weight_type.encode(), len(self.config_json), digest)
        return _PREAMBLE.pack(*fields) + self.config_json


class PackedWeights:
    """This maps a packed-weights file read-only, and gives the address of each array in it.

    The native engine computes straight from the mapping, so workers share one copy. The constructor
    raises LoadError if the file is cut short or in another format.
    """

    def __init__(self, file: BinaryIO) -> None:
        try:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            magic, version, weight_type, config_bytes, digest = _PREAMBLE.unpack_from(self._map)
            if (magic, version) != (_MAGIC, FORMAT_VERSION):
                raise ValueError(f"it is not in format {FORMAT_VERSION}")
            config = json.loads(self._map[_PREAMBLE.size : _PREAMBLE.size + config_bytes])
            self.layout = Layout(config, weight_type.rstrip(b"\0").decode())
            if len(self._map) != self.layout.size:
                raise ValueError(f"it has {len(self._map):,} of its {self.layout.size:,} bytes")
        except (OSError, ValueError, KeyError, struct.error) as error:
            raise LoadError(f"cannot use the packed weights: {error}") from None
        self.digest: str = digest.hex()

    @classmethod
    def open(cls, path: Path) -> Self:
        """Map the packed file at `path`, or raise OSError or LoadError if it is not usable."""
        with path.open("rb") as file:
            return cls(file)

    @cached_property
    def _base(self) -> int:
        """Return the address at which the file is mapped."""
        import numpy as np  # only a worker needs addresses

        return int(np.frombuffer(self._map, np.uint8).ctypes.data)

    def advise(self) -> None:
        """Ask Linux not to read ahead in lookup-only embeddings, and for huge pages elsewhere."""
        start = 0
        for offset, size in [*self.layout.lookup_only_extents, Extent(len(self._map), 0)]:
            if size:
                self._map.madvise(mmap.MADV_RANDOM, offset, size)
            ask_for_huge_pages(self._map, start, offset)
            start = offset + size

    def address(self, name: str, part: str) -> int | None:
        """Return the address of a tensor's array, such as its "scales", or None if it is empty."""
        extent = self.layout.extents[name, part]
        return self._base + extent.offset if extent.size else None

    def matrix_bytes(self, matrix: Matrix) -> int:
        """Return the number of bytes that a step reads to multiply by a matrix."""
        return sum(
            self.layout.extents[matrix.name, part].size for part in ("words", "scales", "gains")
        )
