"""A graph is bound to weights, a KV store and row buffers, to give the operations that C runs."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator
from ctypes import Array

import numpy as np
from numpy.typing import NDArray

from laneway_engine.checkpoint.layout import Segment
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import (
    KV_CODES,
    STRIP,
    CBuffer,
    CMatrix,
    COp,
    CStep,
    ForwardStatus,
    KernelFamily,
    OpKind,
    library,
    round_up_to_strips,
)
from laneway_engine.kernels.types import WEIGHT_CODES
from laneway_engine.models.graph import Op, Rows, Vector
from laneway_engine.native.kv import KVStore

Buffer = NDArray[np.float32]


def _new_buffer(rows: int, width: int) -> Buffer:
    """Allocate a float32 buffer of activations, with padding after each row.

    The memory is mapped, so it is aligned and costs only the rows in use. The padding has room
    for a strip that starts at any column, and its odd cache line keeps rows of a power-of-two width
    out of each other's cache sets.
    """
    stride = round_up_to_strips(width) + STRIP + 16
    memory = mmap.mmap(-1, rows * stride * 4, mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32).reshape(rows, stride)[:, :width]


def _assign_buffers(ops: list[Op], max_rows: int) -> dict[Rows, Buffer]:
    """Allocate an activation buffer for each operation's output, and return the mapping.

    A buffer that is no longer read is reused, so every layer works in the same few.
    """
    last_use = {rows: index for index, op in enumerate(ops) for rows in (op.input, op.out)}
    spare: defaultdict[int, list[Buffer]] = defaultdict(list)
    buffers: dict[Rows, Buffer] = {}
    for index, op in enumerate(ops):
        if op.out not in buffers:
            width = op.out.width
            buffers[op.out] = spare[width].pop() if spare[width] else _new_buffer(max_rows, width)
        if op.input and last_use[op.input] == index:
            spare[op.input.width].append(buffers[op.input])
    return buffers


class BoundGraph:
    """This holds a model's operations as C structures, with their buffers and C threads.

    `NativeEngine` makes one and calls `run` for each step, which leaves its output in `logits`.
    """

    def __init__(
        self, weights: PackedWeights, kv: KVStore, family: KernelFamily, threads: int, max_rows: int
    ) -> None:
        ops = weights.layout.graph.ops
        self._weights, self._kv = weights, kv
        self._buffers = _assign_buffers(ops, max_rows)
        self._constants: list[Buffer] = []
        self._layers_bound = 0
        bound = [each for op in ops for each in self._bind_segments(op)]
        self._ops: Array[COp] = (COp * len(bound))(*bound)
        self.logits = self._buffers[ops[-1].out]
        self._runner = library().lw_runner_create(family.address, threads)
        if not self._runner:
            raise LoadError(f"cannot start {threads} threads; lower --threads")
        weakref.finalize(self, library().lw_runner_destroy, self._runner)

    def run(self, step: CStep) -> bool:
        """Run one forward pass into `logits`, and return True, or False if it was interrupted.

        Raise MemoryError if C cannot allocate its scratch space.
        """
        outcome: int = library().lw_forward(self._runner, self._ops, len(self._ops), step)
        if outcome == ForwardStatus.NO_MEMORY:
            raise MemoryError("no memory for a step's scratch space")
        return outcome == ForwardStatus.DONE

    def _bind_segments(self, op: Op) -> Iterator[COp]:
        """Yield the C operations that carry out `op`: one for each segment of its matrix, if any.

        A segment's padding spills into the next one's outputs, which that one then writes over.
        """
        if not op.matrix:
            yield self._bind_op(op)
            return
        for segment in self._weights.layout.segments[op.matrix]:
            bound = self._bind_op(op)
            bound.out = self._bind_buffer(op.out, segment.first_row)
            bound.weights = self._bind_matrix(segment)
            yield bound

    def _bind_op(self, op: Op) -> COp:
        """Convert an operation to its C structure, with the addresses of all but its matrix.

        Operations must be bound in order, because each attention takes the KV store's next layer.
        """
        first_column = op.columns.start if op.columns else 0
        bound = COp(
            op.kind,
            self._bind_buffer(op.out, first_column),
            scalar=op.scalar,
            accumulate=op.accumulate,
        )
        if op.input:
            bound.input = self._bind_buffer(op.input, first_column)
        if isinstance(op.vector, Vector):
            bound.vector = self._weights.address(op.vector.name, "values")
        elif op.vector:
            self._constants.append(np.array(op.vector, np.float32))
            bound.vector = self._constants[-1].ctypes.data
        if op.columns:
            bound.heads, bound.head_dim = len(op.columns), op.columns.step
        if heads := op.heads:
            bound.heads, bound.kv_heads, bound.head_dim = heads.queries, heads.kv, heads.dim
        if op.kind == OpKind.ATTENTION:
            bound.window, bound.wanted_only = op.window or 0, op.wanted_only
            bound.kv_type, bound.pool_pages = KV_CODES[self._kv.type], self._kv.pages
            bound.kv = self._kv.layer_address(self._layers_bound)
            self._layers_bound += 1
        return bound

    def _bind_buffer(self, rows: Rows, first_column: int) -> CBuffer:
        """Return a `CBuffer` that points to the activations `rows`, from `first_column` on."""
        buffer = self._buffers[rows][:, first_column:]
        return CBuffer(buffer.ctypes.data, buffer.shape[1], buffer.strides[0] // buffer.itemsize)

    def _bind_matrix(self, segment: Segment) -> CMatrix:
        """Return the C structure that points to the packed weights of a matrix's segment."""
        matrix = segment.matrix
        addresses = (self._weights.address(matrix.name, p) for p in ("panels", "gains", "bias"))
        rows = round_up_to_strips(matrix.rows)
        return CMatrix(WEIGHT_CODES[segment.type], rows, matrix.columns, *addresses)
