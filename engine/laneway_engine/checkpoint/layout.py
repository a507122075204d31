"""A layout says what a packed-weights file holds, and where each array lies in it."""

import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from math import prod
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct

from laneway_abi.protocol.records import WeightType
from laneway_engine.checkpoint.recipes import choose_type
from laneway_engine.checkpoint.source import Checkpoint
from laneway_engine.kernels.binding import packed_bytes, round_up_to_strips
from laneway_engine.kernels.types import FLOAT_TYPES
from laneway_engine.models import graph_for
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Matrix

ARRAYS_OFFSET = 64  # the file's preamble comes first
_ALIGNMENT = 64
MOST_ON_DISK = 1 / 2  # of the experts; with more, nearly every token would wait for the disk


class Extent(NamedTuple):
    """An extent is the offset and size, in bytes, of a range of a packed-weights file."""

    offset: int
    size: int


class Table(Struct, frozen=True):
    """The table closes a packed-weights file, as JSON, and says what the file holds."""

    config: dict[str, Any]
    weight_type: str  # as `--weights` names it, or else the type of most of the weights
    types: dict[str, str]  # of each matrix, by the name of its checkpoint module
    rounded: list[str]  # the types that the packer chose; the others are the checkpoint's own
    text_files: dict[str, int] = {}  # each one's size in bytes


class Segment(NamedTuple):
    """A segment is those consecutive modules of a graph's matrix that have the same type.

    Each segment is packed and multiplied as a matrix of its own.
    """

    matrix: Matrix
    type: str
    first_row: int  # in the graph's matrix


class Layout:
    """A layout computes from a `Table` where each array lies in a packed-weights file.

    The packer writes by it and `PackedWeights` reads by it. `extents` is keyed by name and part. A
    segment has the parts "panels" (its packed weights), "gains" and "bias", a vector has "values",
    and a text file has "text". `context` is as for `graph_for`, and moves no array.
    """

    def __init__(self, table: Table, context: int | None = None) -> None:
        self.table, self.weight_type = table, table.weight_type
        self.graph: Graph = graph_for(table.config, context)
        self.segments = {matrix: list(self._split(matrix)) for matrix in self.graph.matrices}
        self.extents: dict[tuple[str, str], Extent] = {}
        self.table_offset = ARRAYS_OFFSET
        for name, part, size in self._array_sizes():
            offset = -(-self.table_offset // _ALIGNMENT) * _ALIGNMENT
            self.extents[name, part] = Extent(offset, size)
            self.table_offset = offset + size
        self.table_json = msgspec.json.encode(table, order="sorted")
        self.size = self.table_offset + len(self.table_json)

    @classmethod
    def plan(cls, checkpoint: Checkpoint, weights: WeightType) -> Self:
        """Return the layout of a checkpoint's packed weights, without any text files.

        `weights` applies unless the checkpoint's own types are to be kept. Raise LoadError if the
        native engine cannot run the checkpoint.
        """
        types: dict[str, str] = {}
        kept: Counter[str] = Counter()
        graph = graph_for(checkpoint.config)
        head, rounded = graph.head, set()
        for matrix in graph.matrices:
            for module, rows in matrix.parts:
                shape = matrix.shape_of(rows, matrix.columns)
                own = checkpoint.type_to_keep(f"{module}.weight", shape)
                types[module] = own or choose_type(weights, module, matrix, head)
                if own:
                    kept[own] += prod(shape) * (not matrix.sensitive)
                else:
                    rounded.add(types[module])
        name = weights if rounded else max(kept, key=kept.__getitem__)
        return cls(Table(checkpoint.config, name, types, sorted(rounded)))

    def _split(self, matrix: Matrix) -> Iterator[Segment]:
        """Yield the segments of a graph's matrix, in the order of their rows."""
        first_row = 0
        for packed_type, parts in groupby(matrix.parts, lambda part: self.table.types[part[0]]):
            segment = Segment(replace(matrix, parts=tuple(parts)), packed_type, first_row)
            first_row += segment.matrix.rows
            yield segment

    @property
    def all_segments(self) -> list[Segment]:
        """Return the segments of every matrix, in the order of reading, but the experts' last."""
        in_order = (segment for segments in self.segments.values() for segment in segments)
        return sorted(in_order, key=lambda segment: bool(segment.matrix.experts))

    def _array_sizes(self) -> Iterator[tuple[str, str, int]]:
        """Yield the `extents` key (name and part) and byte size of every array, in file order.

        Arrays of one kind lie together, so a kernel that reads ahead runs on into the next matrix.
        """
        for vector in self.graph.vectors:
            yield vector.name, "values", 4 * vector.size
        for matrix, packed_type, _ in self.all_segments:
            is_rounded = packed_type in self.table.rounded
            # A head's large columns meet its large inputs, so gains would hurt it.
            has_gains = is_rounded and not (matrix.sensitive or packed_type in FLOAT_TYPES)
            biases = (matrix.experts or 1) * round_up_to_strips(matrix.rows) * matrix.bias
            yield matrix.name, "bias", 4 * biases
            yield matrix.name, "gains", 4 * matrix.columns * has_gains
        for matrix, packed_type, _ in self.all_segments:
            each = packed_bytes(matrix.rows, matrix.columns, packed_type)
            yield matrix.name, "panels", (matrix.experts or 1) * each
        for name, size in sorted(self.table.text_files.items()):
            yield name, "text", size

    @property
    def text_extents(self) -> dict[str, Extent]:
        """Return the byte range of each text file that is packed with the weights, by name."""
        return {name: self.extents[name, "text"] for name in self.table.text_files}

    @property
    def lookup_only_extents(self) -> list[Extent]:
        """Return the file's byte ranges of embedding tables that are not also the output head.

        A step reads only a few rows of those, so they may stay on disk. The ranges are sorted, and
        trimmed to whole pages of memory.
        """
        extents = []
        for matrix in set(self.graph.matrices) - set(self.graph.multiplied_matrices):
            offset, size = self.extents[matrix.name, "panels"]
            start = offset + -offset % mmap.PAGESIZE
            if (pages := (offset + size - start) // mmap.PAGESIZE) > 0:
                extents.append(Extent(start, pages * mmap.PAGESIZE))
        return sorted(extents)

    @property
    def experts_extent(self) -> Extent:
        """Return the file's byte range of all the experts' weights, which may be empty."""
        names = [segment.matrix.name for segment in self.all_segments if segment.matrix.experts]
        if not names:
            return Extent(0, 0)
        start = self.extents[names[0], "panels"].offset
        return Extent(start, sum(self.extents[names[-1], "panels"]) - start)

    @property
    def resident_bytes(self) -> int:
        """Return the bytes that serving keeps in memory: the file less `lookup_only_extents`."""
        return self.size - sum(extent.size for extent in self.lookup_only_extents)

    @property
    def least_bytes(self) -> int:
        """Return the least memory for the weights, with which Linux reads some experts again."""
        return self.resident_bytes - int(self.experts_extent.size * MOST_ON_DISK)

    def matrix_bytes(self, matrix: Matrix) -> int:
        """Return the number of bytes of a graph's matrix, or of one expert's part of it."""
        names = [segment.matrix.name for segment in self.segments[matrix]]
        size = sum(self.extents[name, part].size for name in names for part in ("panels", "gains"))
        return size // (matrix.experts or 1)
