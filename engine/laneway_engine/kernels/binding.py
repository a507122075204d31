"""The kernel library is loaded through ctypes, with structures that mirror kernels.h and pass.h."""

import ctypes
import functools
import hashlib
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from importlib.resources import files
from pathlib import Path
from typing import get_args

from laneway_abi.model_spec import KernelFamilyName
from laneway_engine.contract import LoadError
from laneway_engine.kernels.types import WEIGHT_CODES

BLOCK = 32
STRIP = 32
PAGE_TOKENS = 32
MAX_HEAD_DIM = 512
HEAD_DIM_MULTIPLE = 16  # the floats in the widest vector
STATE_COLUMNS = 32
MAX_STATE_ROWS = 256
MAX_TAPS = 16

KV_CODES = {"f16": 0, "f32": 1, "q8": 2, "q16": 3}

OpKind = IntEnum(
    "OpKind",
    "EMBED ANGLES NORM LAYER_NORM ROPE ACTIVATE SCALE STORE_KV CHOOSE GATHER COMBINE "
    "DELTA_GATES KEEP MATMUL ATTENTION SORT CONVOLVE DELTA_RULE SELECT",
    start=0,
)
Activation = IntEnum(
    "Activation", "NONE SILU GELU EXACT_GELU SIGMOID CLAMPED_SILU SOFT_CAP", start=0
)
Lookup = IntEnum("Lookup", "TOKEN POSITION TEXT NONE", start=0)
Pool = IntEnum("Pool", "LAST FIRST MEAN MAX", start=0)
ForwardStatus = IntEnum("ForwardStatus", "DONE DROPPED NO_MEMORY", start=0)


class CMatrix(Structure):
    """This mirrors C's `matrix`: the type, shape and addresses of a packed weight matrix.

    `BoundGraph` fills one in for each `COp` that uses a matrix.
    """

    _fields_ = (
        ("type", c_int32),
        ("rows", c_int32),
        ("columns", c_int32),
        ("panels", c_void_p),
        ("gains", c_void_p),
        ("bias", c_void_p),
    )


class CBuffer(Structure):
    """This mirrors C's `buffer`: a pointer to activations, with a float32 row for each token.

    A row is `pieces` of `width` floats that start `spacing` apart, and rows are `stride` apart.
    """

    _fields_ = (
        ("data", c_void_p),
        ("width", c_int32),
        ("stride", c_int32),
        ("pieces", c_int32),
        ("spacing", c_int32),
    )


class COp(Structure):
    """This mirrors C's `op`: one operation of a forward pass, with its memory's addresses.

    `BoundGraph` makes one from each `Op`, and passes the array of them to `lw_forward`.
    """

    _fields_ = (
        ("kind", c_int32),
        ("out", CBuffer),
        ("inputs", CBuffer * 4),
        ("weights", CMatrix),
        ("vectors", c_void_p * 2),
        ("scale", c_float),
        ("epsilon", c_float),
        ("limit", c_float),
        ("accumulate", c_int32),
        ("activation", c_int32),
        ("routed", c_int32),
        ("experts", c_int32),
        ("renormalise", c_int32),
        ("window", c_int32),
        ("two_way", c_int32),
        ("refines_ends", c_int32),
        ("lookup", c_int32),
        ("first_row", c_int32),
        ("pooling", c_int32),
        ("taps", c_int32),
        ("tiled", c_int32),
        ("kv_type", c_int32),
        ("kv_heads", c_int32),
        ("pool_pages", c_int32),
        ("page_table", c_int32),
        ("kv", c_void_p),
        ("state_offset", c_int64),
    )


class CSpan(Structure):
    """This mirrors C's `span`: one sequence's new tokens in a step, its KV pages and its state.

    There are `count` tokens from `position` on, and the last `wanted` of them need logits.
    """

    _fields_ = (
        ("pages", c_void_p * 2),
        ("state_before", c_void_p),
        ("state_after", c_void_p),
        ("position", c_int32),
        ("count", c_int32),
        ("wanted", c_int32),
        ("settled", c_int32),
        ("first_kept", c_int32),
        ("second_text", c_int32),
        ("first_pooled", c_int32),
    )


class CStep(Structure):
    """This mirrors C's `step`: the tokens, spans and thread count of one forward pass.

    `NativeEngine.step` makes one for each call of `lw_forward`.
    """

    _fields_ = (
        ("spans", POINTER(CSpan)),
        ("tokens", c_void_p),
        ("span_count", c_int32),
        ("threads", c_int32),
        ("interrupt", c_void_p),
        ("spare_core_ns", c_int64),
        ("resting", c_uint64),
        ("longest_ns", c_int64),
        ("next_op", c_int32),
    )


_SIGNATURES = {
    "lw_family": (c_void_p, [c_char_p]),
    "lw_runner_create": (c_void_p, [c_void_p, c_int]),
    "lw_runner_place": (None, [c_void_p, c_int, c_char_p, c_size_t]),
    "lw_runner_destroy": (None, [c_void_p]),
    "lw_forward": (c_int, [c_void_p, POINTER(COp), c_int, POINTER(CStep)]),
    "lw_packed_bytes": (c_size_t, [c_int, c_int, c_int]),
    "lw_pack": (None, [c_void_p, c_int, c_int, c_int, c_void_p]),
    "lw_repack": (c_bool, [c_void_p, c_size_t, c_int, c_int, c_int, c_void_p]),
    "lw_largest": (None, [c_void_p, c_int, c_int, c_void_p]),
    "lw_mask": (None, [c_void_p, c_void_p, c_char_p, c_int]),
    "lw_draw": (c_int, [c_void_p, c_void_p, c_char_p, c_int, c_int, c_float, c_uint64, c_void_p]),
    "lw_exponentiate": (c_double, [c_void_p, c_void_p, c_void_p, c_int, c_float, POINTER(c_float)]),
}


def round_up_to_strips(rows: int) -> int:
    """Round a matrix's row count up to a multiple of `STRIP`, the rows multiplied together."""
    return -(-rows // STRIP) * STRIP


def packed_bytes(rows: int, columns: int, packed_type: str) -> int:
    """Return the size of a packed matrix of this shape, with its rows padded to whole strips."""
    code = WEIGHT_CODES[packed_type]
    size: int = library().lw_packed_bytes(round_up_to_strips(rows), columns, code)
    return size


def _library_path() -> Path:
    """Return the path of the compiled kernel library."""
    return Path(str(files("laneway_engine.kernels") / "liblaneway_kernels.so"))


@functools.cache
def library() -> ctypes.CDLL:
    """Return liblaneway_kernels.so through ctypes, loading it on the first call."""
    loaded = ctypes.CDLL(str(_library_path()))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def build_digest() -> str:
    """Return a hash of the kernel library's file, which identifies this build in a fingerprint."""
    return hashlib.sha256(_library_path().read_bytes()).hexdigest()


def runnable_families() -> list[KernelFamilyName]:
    """Return the names of the kernel families that this CPU can run, fastest first."""
    return [name for name in get_args(KernelFamilyName) if library().lw_family(name.encode())]


class KernelFamily:
    """This is a handle to the C kernels for one instruction set, such as AVX2.

    A worker makes one, and the native engine and the sampler pass its `address` to C.
    """

    def __init__(self, name: KernelFamilyName | None = None) -> None:
        """Choose the named family, or the fastest, and raise LoadError if this CPU lacks it."""
        runnable = runnable_families()
        self.name = name or runnable[0]
        if self.name not in runnable:
            raise LoadError(
                f"this CPU cannot run the {name} kernels; it can run {', '.join(runnable)}"
            )
        self.address: int = library().lw_family(self.name.encode())
