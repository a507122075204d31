"""The KV cache and the recurrent states lie in anonymous memory mappings."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from laneway_engine.kernels.binding import PAGE_TOKENS
from laneway_engine.models.operations import KVLayer
from laneway_engine.native.cache_shape import CacheShape


class Arena:
    """This is the memory of a pool of `slots`, each of which has a cell in each of some columns.

    The layout is [column][slot]. A KV head is a column, so attention reads consecutive pages as one
    stream. Linux provides the memory only as it is first written.
    """

    def __init__(self, cell_bytes: Sequence[int], slots: int, advice: int) -> None:
        self.slots, self.slot_bytes, self._cell_bytes = slots, sum(cell_bytes), cell_bytes
        self._starts = [slots * before for before in accumulate(cell_bytes, initial=0)]
        self._map = mmap.mmap(-1, max(1, self._starts.pop()), mmap.MAP_PRIVATE)
        rest = np.frombuffer(self._map, np.uint8)
        self._base: int = rest.ctypes.data
        self._blocks = []  # each is [column][slot][byte], for a run of columns of one size
        for size, run in groupby(cell_bytes):
            columns = len(list(run))
            block, rest = np.split(rest, [columns * slots * size])
            self._blocks.append(block.reshape(columns, slots, size))
        with suppress(OSError):  # a kernel without huge pages refuses any advice about them
            self._map.madvise(advice)

    def address(self, column: int, slot: int = 0) -> int:
        """Return the address of a cell."""
        return self._base + self._starts[column] + slot * self._cell_bytes[column]

    def cells(self, slot: int) -> list[NDArray[np.uint8]]:
        """Return views that together cover one slot."""
        return [block[:, slot] for block in self._blocks]

    def copy(self, source: int, target: int) -> None:
        """Copy one slot to another."""
        for start, size in zip(self._starts, self._cell_bytes, strict=True):
            self._map.move(start + target * size, start + source * size, size)

    def discard(self, slots: Iterable[int]) -> None:
        """Give Linux back the whole pages of memory that these slots cover."""
        runs: list[list[int]] = []
        for slot in sorted(slots):
            if runs and runs[-1][1] == slot:
                runs[-1][1] += 1
            else:
                runs.append([slot, slot + 1])
        for start, size in zip(self._starts, self._cell_bytes, strict=True):
            for first, stop in runs:
                at = start + first * size + -(start + first * size) % mmap.PAGESIZE
                if (pages := (start + stop * size - at) // mmap.PAGESIZE) > 0:
                    self._map.madvise(mmap.MADV_DONTNEED, at, pages * mmap.PAGESIZE)


class KVStore:
    """This maps the memory for the whole layers' pages, the windowed layers' pages and the states.

    The three share a budget of `pages` of the first kind, so each has addresses for all of it. A
    step of up to `max_rows` tokens in `lanes` lanes holds a few more windowed pages while it runs.
    """

    def __init__(self, shape: CacheShape, pages: int, *, lanes: int, max_rows: int) -> None:
        self.shape, self.pages, self.size = shape, pages, pages * shape.page_bytes
        cost, self._places = shape.cost, {}
        in_a_step = max_rows // PAGE_TOKENS + lanes + 1
        windowed = int(pages / cost.window_weight) + in_a_step if shape.windowed else 0
        self.tables: list[Arena] = []
        for layers, slots in ((shape.whole, pages), (shape.windowed, windowed)):
            cells: list[int] = []
            for layer in layers:
                self._places[layer] = (len(self.tables), len(cells))
                cells += [shape.head_bytes(layer)] * layer.heads
            if layers:  # with huge pages, one token would touch 2 MB for every head
                self.tables.append(Arena(cells, slots, mmap.MADV_NOHUGEPAGE))
        states = pages // cost.recurrent if cost.recurrent else 0
        self.states = Arena([shape.state_bytes], states, mmap.MADV_HUGEPAGE)

    def locate(self, layer: KVLayer) -> tuple[int, int]:
        """Return which of the `tables` has a layer, and the address at which the layer starts."""
        table, column = self._places[layer]
        return table, self.tables[table].address(column)
