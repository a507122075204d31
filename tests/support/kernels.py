"""One operation is run by itself, through the kernel library's forward pass."""

import ctypes

import numpy as np

from laneway_engine.kernels.binding import CBuffer, COp, CSpan, CStep, ForwardStatus, library


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def buffer(array, piece=None):
    piece = piece or array.shape[1]
    return CBuffer(array.ctypes.data, piece, array.strides[0] // 4, array.shape[1] // piece, piece)


def operation(kind, out, *inputs, vectors=(), **settings):
    addresses = tuple(vector.ctypes.data for vector in vectors)
    return COp(kind, out, inputs, vectors=addresses, **{"scale": 1} | settings)


def run(family, op, rows, *, position=0, pages=None, tokens=None, threads=2):
    """`op` may be a list of several."""
    ops = op if isinstance(op, list) else [op]
    tables = () if pages is None else (pages.ctypes.data,)
    span = CSpan(tables, position=position, count=rows, wanted=rows)
    step = CStep(ctypes.pointer(span), None if tokens is None else tokens.ctypes.data, 1, threads)
    runner = library().lw_runner_create(family.address, threads)
    status = library().lw_forward(runner, (COp * len(ops))(*ops), len(ops), step)
    library().lw_runner_destroy(runner)
    assert status == ForwardStatus.DONE


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
