"""A checkpoint's tensors are quantised and written into a packed-weights file."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laneway_engine.checkpoint.packed import Layout
from laneway_engine.checkpoint.tensors import Tensors
from laneway_engine.kernels.binding import STRIP, round_up_to_strips
from laneway_engine.kernels.packing import column_gains, pack_rows
from laneway_engine.models.graph import Matrix

_PIECE_WEIGHTS = 2**20  # all that a thread holds in float32 at one time

PlacedArrays = Iterator[tuple[int, NDArray[Any]]]  # arrays, each with its offset in the file


def write_packed(
    path: Path, layout: Layout, tensors: Tensors, progress: Callable[[int, int], None]
) -> None:
    """Convert a checkpoint's tensors on a pool of threads, into a packed-weights file.

    The file is written as `partial` and renamed to `path` at the end, so the next run overwrites
    what a killed one left. The caller must hold the cache folder's lock.
    """
    scratch = path.with_name("partial")
    jobs = [
        _vector_arrays(layout, tensors),
        *(_matrix_arrays(layout, tensors, m) for m in layout.graph.matrices),
    ]
    digest = hashlib.sha256(layout.header(b""))
    try:
        with (
            scratch.open("wb") as file,
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads,
        ):
            os.posix_fallocate(file.fileno(), 0, layout.size)
            for done, job_digest in enumerate(
                threads.map(partial(_write_arrays, file.fileno()), jobs), 1
            ):
                digest.update(job_digest)
                progress(done, len(jobs))
            os.pwrite(file.fileno(), layout.header(digest.digest()), 0)
            os.fsync(file.fileno())
            for extent in layout.lookup_only_extents:
                os.posix_fadvise(file.fileno(), *extent, os.POSIX_FADV_DONTNEED)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _write_arrays(fd: int, arrays: PlacedArrays) -> bytes:
    """Write each array at its offset in the file, and return a digest of them all."""
    digest = hashlib.sha256()
    for offset, array in arrays:
        os.pwrite(fd, array.data, offset)
        digest.update(array.data)
    return digest.digest()


def _vector_arrays(layout: Layout, tensors: Tensors) -> PlacedArrays:
    """Yield the values of every one-dimensional tensor, each with its offset in the file."""
    for vector in layout.graph.vectors:
        values = tensors.read(vector.name, (vector.width,)) + np.float32(vector.offset)
        yield layout.extents[vector.name, "values"].offset, values


def _matrix_arrays(layout: Layout, tensors: Tensors, matrix: Matrix) -> PlacedArrays:
    """Convert a weight matrix to its packed type, and yield (file offset, array) pairs.

    The arrays are any bias and column gains, and then the packed weights and their scales, a few
    rows at a time.
    """

    def offset(part: str) -> int:
        """Return the file offset of this matrix's "bias", "gains", "words" or "scales"."""
        return layout.extents[matrix.name, part].offset

    if matrix.bias:
        biases = [tensors.read(f"{module}.bias", (size,)) for module, size in matrix.parts]
        yield offset("bias"), np.concatenate(biases)
    weight_type = layout.type_of(matrix)
    gains = np.ones(matrix.columns, np.float32)
    if weight_type != "bf16":
        if not matrix.sensitive:  # a head's large columns meet its large inputs: gains would hurt
            gains = column_gains(
                _read_in_pieces(tensors, replace(matrix, parts=(p,))) for p in matrix.parts
            )
        yield offset("gains"), gains
    words_at, scales_at = offset("words"), offset("scales")
    for piece in _read_in_pieces(tensors, matrix):
        whole_strips = np.pad(
            piece / gains, ((0, round_up_to_strips(len(piece)) - len(piece)), (0, 0))
        )
        words, scales = pack_rows(whole_strips, weight_type)
        yield from ((words_at, words), (scales_at, scales))
        words_at, scales_at = words_at + words.nbytes, scales_at + scales.nbytes


def _read_in_pieces(tensors: Tensors, matrix: Matrix) -> Iterator[NDArray[np.float32]]:
    """Yield a weight matrix in float32, as slices of about `_PIECE_WEIGHTS` weights.

    The rows are those of the checkpoint tensors in `matrix.parts`, one tensor after another.
    """
    stride = max(1, _PIECE_WEIGHTS // matrix.columns // STRIP) * STRIP
    for start in range(0, matrix.rows, stride):
        stop = min(start + stride, matrix.rows)
        piece = np.empty((stop - start, matrix.columns), np.float32)
        base = 0
        for module, size in matrix.parts:
            low, high = max(start, base), min(stop, base + size)
            if low < high:
                rows = slice(low - base, high - base)
                piece[low - start : high - start] = tensors.read(
                    f"{module}.weight", (size, matrix.columns), rows
                )
            base += size
        yield piece
