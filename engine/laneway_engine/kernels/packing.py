"""Packing turns rows of floats, or of a GGUF's blocks, into the layout that weights.h describes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laneway_engine.kernels.binding import (
    BLOCK,
    library,
    packed_bytes,
    round_up_to_strips,
)
from laneway_engine.kernels.types import FLOAT_TYPES, QUANTISED_TYPES, WEIGHT_CODES

_ROUNDED_TYPES = (*FLOAT_TYPES, "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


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


def pack_floats(source: NDArray[np.float32], packed_type: str) -> NDArray[np.uint8]:
    """Round a float32 matrix to `packed_type`, and return it in the layout that the kernels read.

    A matrix may be packed in slices of whole strips, whose results are then concatenated. Raise
    ValueError unless its columns are a multiple of `BLOCK` and floats can be rounded to that type.
    """
    # The kernels read a whole chunk's minimums, which a Q2_K chunk of one block is too small for.
    too_short = packed_type == "Q2_K" and source.shape[1] % QUANTISED_TYPES["Q2_K"].weights == BLOCK
    if source.shape[1] % BLOCK or too_short or packed_type not in _ROUNDED_TYPES:
        raise ValueError(f"rows of {source.shape[1]} floats cannot be rounded to {packed_type}")
    source = _pad_to_strips(source.astype(np.float32, copy=False))
    panels = np.zeros(packed_bytes(len(source), source.shape[1], packed_type), np.uint8)
    code = WEIGHT_CODES[packed_type]
    library().lw_pack(source.ctypes.data, *source.shape, code, panels.ctypes.data)
    return panels


def repack_blocks(source: NDArray[np.uint8], packed_type: str) -> NDArray[np.uint8]:
    """Return rows of a GGUF's quantised blocks in the layout that the kernels read.

    Codes of six bits or fewer are kept. Most blocks of Q8_0 are rounded again, a little more
    coarsely, so that their 16-bit sums cannot overflow. Slices are as for `pack_floats`. Raise
    ValueError if a row is not whole blocks, or a scale is NaN or infinite.
    """
    block = QUANTISED_TYPES[packed_type]
    blocks, stray_bytes = divmod(source.shape[1], block.bytes)
    if stray_bytes:
        raise ValueError(f"a row of {source.shape[1]} bytes is not whole blocks of {packed_type}")
    source = _pad_to_strips(source)
    shape, code = (len(source), blocks * block.weights), WEIGHT_CODES[packed_type]
    panels = np.zeros(packed_bytes(*shape, packed_type), np.uint8)
    if not library().lw_repack(
        source.ctypes.data, source.shape[1], *shape, code, panels.ctypes.data
    ):
        raise ValueError("a scale is NaN or infinite, so the file is damaged")
    return panels


def _pad_to_strips(rows: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous copy of a matrix, with rows of zeros added up to a whole strip."""
    return np.ascontiguousarray(
        np.pad(rows, ((0, round_up_to_strips(len(rows)) - len(rows)), (0, 0)))
    )
