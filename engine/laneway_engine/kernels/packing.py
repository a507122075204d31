"""Packing turns float32 rows of weights into the layout that kernels.h describes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneway_abi.model_spec import WeightType
from laneway_engine.kernels.binding import (
    BLOCK,
    PANEL,
    WEIGHT_CODES,
    library,
    packed_sizes,
)


class PackedRows(NamedTuple):
    """This is the result of `pack_rows`: weights as 32-bit words, and a scale for each block."""

    words: NDArray[np.uint32]
    scales: NDArray[np.float16]  # empty for bf16


def column_gains(parts: Iterable[Iterable[NDArray[np.float32]]]) -> NDArray[np.float32]:
    """Return the typical magnitude of each column of a weight matrix, relative to the others.

    Each of `parts` yields slices of the rows of one tensor that the matrix stacks. Every row has an
    equal say within its tensor, and every tensor within the matrix.

    Columns are divided by these gains before they are quantised, so that a large one does not
    coarsen the 31 that share its scales.
    """
    sizes = []
    for pieces in parts:
        squares = (np.square(piece, dtype=np.float64) + 1e-30 for piece in pieces)
        energy = np.sum([(s / s.mean(axis=1, keepdims=True)).sum(axis=0) for s in squares], axis=0)
        sizes.append(np.sqrt(energy / energy.mean()).clip(1 / 64))
    gains: NDArray[np.float64] = np.prod(sizes, axis=0) ** (1 / len(sizes))
    return gains.astype(np.float16).astype(np.float32)  # rounded, so that every libm agrees


def pack_rows(source: NDArray[np.float32], weight_type: WeightType) -> PackedRows:
    """Convert a float32 matrix to `weight_type`, in the layout that the kernels read.

    Raise ValueError unless its rows are a multiple of `PANEL` and its columns of `BLOCK`. A matrix
    may be packed in slices of rows, whose results are then concatenated.
    """
    rows, columns = source.shape
    if rows % PANEL or columns % BLOCK:
        raise ValueError(f"cannot pack {rows} x {columns}: it is not whole panels and blocks")
    source = np.ascontiguousarray(source, np.float32)
    word_count, scale_count = packed_sizes(rows, columns, weight_type)
    words, scales = np.empty(word_count, np.uint32), np.empty(scale_count, np.float16)
    library().lw_pack(
        source.ctypes.data,
        rows,
        columns,
        WEIGHT_CODES[weight_type],
        words.ctypes.data,
        scales.ctypes.data,
    )
    return PackedRows(words, scales)
