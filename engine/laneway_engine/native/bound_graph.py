"""A graph is bound to weights, a KV store and row buffers, to give the operations that C runs."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from ctypes import Array
from dataclasses import replace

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
from laneway_engine.models.operations import Buffer, KVLayer, Op, Rows, StateLayer, Vector
from laneway_engine.native.kv import KVStore

Floats = NDArray[np.float32]

# `Op` and `COp` both have these fields.
_SETTINGS = ["scale", "epsilon", "limit", "accumulate", "activation"]
_SETTINGS += ["experts", "renormalise", "taps", "tiled", "window", "two_way"]
_SETTINGS += ["refines_ends", "lookup", "first_row", "pooling"]


def _new_buffer(rows: int, width: int) -> Floats:
    """Allocate a float32 buffer of activations, with padding after each row.

    The memory is mapped, so it is aligned and costs only the rows in use. The padding has room
    for a strip that starts at any column, and its odd cache line keeps rows of a power-of-two width
    out of each other's cache sets.
    """
    stride = round_up_to_strips(width) + STRIP + 16
    memory = mmap.mmap(-1, rows * stride * 4, mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32).reshape(rows, stride)[:, :width]


def _assign_memory(ops: list[Op], max_rows: int) -> dict[Buffer, Floats]:
    """Allocate the memory of each buffer that the operations use, and return the mapping.

    Memory that is no longer read is reused, so every layer works in the same few arrays. Experts'
    rows and kept rows are not in the tokens' order, so they never share with tokens' rows: one
    thread might write a row that another has yet to read.
    """
    last_use = {rows.buffer: index for index, op in enumerate(ops) for rows in op.operands}
    spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)
    memory: dict[Buffer, Floats] = {}
    for index, op in enumerate(ops):
        if op.out and (new := op.out.buffer) not in memory:
            free, rows = spare[new.width, new.chosen], max_rows * (new.chosen or 1)
            reuses = free and op.kind != OpKind.KEEP
            memory[new] = free.pop() if reuses else _new_buffer(rows, new.width)
        for buffer in dict.fromkeys(rows.buffer for rows in op.inputs):
            if last_use[buffer] == index:
                spare[buffer.width, buffer.chosen].append(memory[buffer])
    return memory


def _add_replay(graph_ops: list[Op]) -> tuple[list[Op], list[Op]]:
    """Return a graph's operations with KEEPs added, and those that replay the kept rows.

    Each recurrent operation keeps its unsettled tokens' inputs, and its replay has no output.
    """
    ops, replay = [], []
    for op in graph_ops:
        if isinstance(op.cache, StateLayer):
            kept = {rows.buffer: Buffer(rows.buffer.width) for rows in op.inputs}
            for buffer, copy in kept.items():
                mine = [rows for rows in op.inputs if rows.buffer is buffer]
                start = min(rows.start for rows in mine)
                size = max(rows.start + rows.width for rows in mine) - start
                ops.append(Op(OpKind.KEEP, Rows(copy, start, size), (Rows(buffer, start, size),)))
            inputs = tuple(replace(rows, buffer=kept[rows.buffer]) for rows in op.inputs)
            replay.append(replace(op, out=None, inputs=inputs))
        ops.append(op)
    return ops, replay


class BoundGraph:
    """This holds a model's operations as C structures, with their buffers and C threads.

    `NativeEngine` makes one and calls `run` for each step, which leaves its output in `logits`.
    """

    def __init__(
        self,
        weights: PackedWeights,
        kv: KVStore,
        family: KernelFamily,
        threads: int,
        max_rows: int,
        thread_cpus: Sequence[Sequence[int]],
    ) -> None:
        ops, replay = _add_replay(weights.layout.graph.ops)
        self._weights, self._kv = weights, kv
        self._memory = _assign_memory([*ops, *replay], max_rows)
        self._constants: list[Floats] = []
        self._ops, self._replay_ops = self._bind_all(ops), self._bind_all(replay)
        self.logits = self._memory[weights.layout.graph.output.buffer]
        self._runner = library().lw_runner_create(family.address, threads)
        if not self._runner:
            raise LoadError(f"cannot start {threads} threads; lower --threads")
        weakref.finalize(self, library().lw_runner_destroy, self._runner)
        for thread, cpus in enumerate(thread_cpus):
            mask = sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 64 * 8 + 8, "little")
            library().lw_runner_place(self._runner, thread, mask, len(mask))

    def run(self, step: CStep, *, replay: bool = False) -> bool:
        """Run one forward pass into `logits`, and return True, or False if it was interrupted.

        With `replay`, only add the latest pass's kept rows to the recurrent states. Raise
        MemoryError if C cannot allocate its scratch space.
        """
        ops = self._replay_ops if replay else self._ops
        outcome: int = library().lw_forward(self._runner, ops, len(ops), step)
        if outcome == ForwardStatus.NO_MEMORY:
            raise MemoryError("no memory for a step's scratch space")
        return outcome == ForwardStatus.DONE

    def _bind_all(self, ops: Iterable[Op]) -> "Array[COp]":
        """Return the array of C operations that carries out `ops`."""
        bound = [each for op in ops for each in self._bind_segments(op)]
        return (COp * len(bound))(*bound)

    def _bind_segments(self, op: Op) -> Iterator[COp]:
        """Yield the C operations that carry out `op`: one for each segment of its matrix, if any.

        A segment's padding spills into the next one's outputs, which that one then writes over.
        """
        if not (op.matrix and op.out):
            yield self._bind_op(op)
            return
        for segment in self._weights.layout.segments[op.matrix]:
            bound = self._bind_op(op)
            bound.out.data += 4 * segment.first_row
            bound.weights, bound.routed = self._bind_matrix(segment), bool(op.matrix.experts)
            yield bound

    def _bind_op(self, op: Op) -> COp:
        """Convert an operation to its C structure, with the addresses of all but its matrix."""
        bound = COp(op.kind, **{name: getattr(op, name) for name in _SETTINGS})
        if op.out:
            bound.out = self._bind_rows(op.out)
        for index, rows in enumerate(op.inputs):
            bound.inputs[index] = self._bind_rows(rows)
        for index, vector in enumerate(op.vectors):
            if isinstance(vector, Vector):
                bound.vectors[index] = self._weights.address(vector.name, "values")
            else:
                self._constants.append(np.array(vector, np.float32))
                bound.vectors[index] = self._constants[-1].ctypes.data
        if isinstance(layer := op.cache, KVLayer):
            table, bound.kv = self._kv.locate(layer)
            bound.page_table, bound.pool_pages = table, self._kv.tables[table].slots
            bound.kv_type = KV_CODES[self._kv.shape.types[layer]]
            bound.kv_heads = layer.heads
        elif layer:
            bound.state_offset = layer.offset
        return bound

    def _bind_rows(self, rows: Rows) -> CBuffer:
        """Return a `CBuffer` that points to some columns of activations."""
        memory = self._memory[rows.buffer]
        address, stride = memory.ctypes.data + 4 * rows.start, memory.strides[0] // 4
        return CBuffer(address, rows.size, stride, rows.pieces, rows.spacing)

    def _bind_matrix(self, segment: Segment) -> CMatrix:
        """Return the C structure that points to the packed weights of a matrix's segment."""
        matrix = segment.matrix
        addresses = (self._weights.address(matrix.name, p) for p in ("panels", "gains", "bias"))
        rows = round_up_to_strips(matrix.rows)
        return CMatrix(WEIGHT_CODES[segment.type], rows, matrix.columns, *addresses)
