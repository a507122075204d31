"""A checkpoint's tensors are converted and written into a packed-weights file."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from laneway_engine.checkpoint.layout import Layout, Segment
from laneway_engine.checkpoint.packed import content_digest, preamble
from laneway_engine.checkpoint.packed_files import PARTIAL
from laneway_engine.checkpoint.source import Checkpoint
from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import STRIP, round_up_to_strips
from laneway_engine.kernels.packing import column_gains, pack_floats, repack_blocks
from laneway_engine.kernels.types import FLOAT_TYPES
from laneway_engine.models.operations import Matrix

_PIECE_WEIGHTS = 2**20  # all that a thread holds at one time

PlacedArrays = Iterator[tuple[int, NDArray[Any]]]  # arrays, each with its offset in the file
Reader = Callable[[str, tuple[int, ...], slice, int | None], NDArray[Any]]  # as `Checkpoint.read`


def write_packed(
    path: Path,
    layout: Layout,
    checkpoint: Checkpoint,
    progress: Callable[[int, int], None],
    before_rename: Callable[[], None],
) -> None:
    """Convert a checkpoint's tensors on a pool of threads, into a packed-weights file.

    The file is written as `partial` and renamed to `path` at the end, so the next run overwrites
    what a killed one left. `before_rename` may raise to prevent that. The caller must hold the
    cache folder's lock.
    """
    steps, size = len(layout.all_segments) + 2, layout.size
    progress(0, size)
    texts = checkpoint.text_files()
    sizes = {name: len(text) for name, text in texts.items()}
    layout = Layout(msgspec.structs.replace(layout.table, text_files=sizes))
    jobs = [
        _small_arrays(layout, checkpoint, texts),
        *(_segment_arrays(layout, checkpoint, segment) for segment in layout.all_segments),
    ]
    scratch = path.with_name(PARTIAL)
    try:
        with (
            scratch.open("w+b") as file,
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads,
        ):
            fd = file.fileno()
            os.posix_fallocate(fd, 0, layout.size)
            for done, _ in enumerate(threads.map(partial(_write_arrays, fd), jobs), 1):
                progress(size * done // steps, size)
            os.fsync(fd)  # first, since Linux cannot drop pages that it has yet to write
            _write_at(fd, memoryview(preamble(layout, content_digest(fd, layout))), 0)
            os.fsync(fd)
        before_rename()
        scratch.replace(path)
        progress(size, size)
    finally:
        scratch.unlink(missing_ok=True)


def _write_arrays(fd: int, arrays: PlacedArrays) -> None:
    """Write each array at its offset in the file."""
    for offset, array in arrays:
        _write_at(fd, array.reshape(-1).view(np.uint8).data, offset)


def _write_at(fd: int, data: memoryview, offset: int) -> None:
    """Write all of `data` at `offset`, though a filling disk may take only a part at a time."""
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def _small_arrays(
    layout: Layout, checkpoint: Checkpoint, texts: Mapping[str, bytes]
) -> PlacedArrays:
    """Yield the small tensors, the text files and the table, each with its offset."""
    for vector in layout.graph.vectors:
        values = checkpoint.read(vector.name, vector.shape) + np.float32(vector.offset)
        yield layout.extents[vector.name, "values"].offset, values.T.copy()
    for name, extent in layout.text_extents.items():
        yield extent.offset, np.frombuffer(texts[name], np.uint8)
    yield layout.table_offset, np.frombuffer(layout.table_json, np.uint8)


def _segment_arrays(layout: Layout, checkpoint: Checkpoint, segment: Segment) -> PlacedArrays:
    """Convert a segment of a weight matrix, and yield (file offset, array) pairs.

    The arrays are any bias and column gains, and then the packed weights, a few rows at a time.
    """
    matrix = segment.matrix
    bias_at, gains_at, (offset, _) = (
        layout.extents[matrix.name, part] for part in ("bias", "gains", "panels")
    )
    if matrix.bias:
        for expert in _experts_of(matrix):
            biases = [
                checkpoint.read(f"{module}.bias", matrix.shape_of(size), expert=expert)
                for module, size in matrix.parts
            ]
            before = (expert or 0) * round_up_to_strips(matrix.rows)
            yield bias_at.offset + 4 * before, np.concatenate(biases)
    gains = np.ones(matrix.columns, np.float32)
    if gains_at.size:
        gains = column_gains(
            _read_in_pieces(checkpoint.read, replace(matrix, parts=(p,))) for p in matrix.parts
        )
        yield gains_at.offset, gains
    if segment.type in layout.table.rounded or segment.type in FLOAT_TYPES:
        pieces = _read_in_pieces(checkpoint.read, matrix)
        packed = (pack_floats(piece / gains, segment.type) for piece in pieces)
    else:
        pieces = _read_in_pieces(checkpoint.read_blocks, matrix)
        packed = (repack_blocks(piece, segment.type) for piece in pieces)
    try:
        for panels in packed:
            yield offset, panels
            offset += panels.nbytes
    except ValueError as error:
        raise LoadError(f"{matrix.name} cannot be packed: {error}") from None


def _read_in_pieces(read: Reader, matrix: Matrix) -> Iterator[NDArray[Any]]:
    """Yield a weight matrix as `read` gives it, in whole strips of about `_PIECE_WEIGHTS` weights.

    The rows are those of the checkpoint tensors in `matrix.parts`, one tensor after another.
    Each expert's rows follow those of the one before.
    """
    stride = max(1, _PIECE_WEIGHTS // matrix.columns // STRIP) * STRIP
    for expert, start in product(_experts_of(matrix), range(0, matrix.rows, stride)):
        slices, base = [], 0
        for module, size in matrix.parts:
            low, high = max(start - base, 0), min(start + stride - base, size)
            if low < high:
                shape = matrix.shape_of(size, matrix.columns)
                slices.append(read(f"{module}.weight", shape, slice(low, high), expert))
            base += size
        yield np.concatenate(slices)


def _experts_of(matrix: Matrix) -> Sequence[int | None]:
    """Return the index of each of a matrix's experts, or only None if it is dense."""
    return range(matrix.experts) or [None]
