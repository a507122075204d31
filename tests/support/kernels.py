"""One operation is run by itself, through the kernel library's forward pass."""

import ctypes

import numpy as np

from laneway_engine.kernels.binding import CBuffer, CSpan, CStep, ForwardStatus, library


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def buffer(array):
    return CBuffer(array.ctypes.data, array.shape[1], array.strides[0] // 4)


def run(family, op, rows, *, position=0, pages=None, tokens=None, threads=2):
    span = CSpan(None if pages is None else pages.ctypes.data, position, rows, rows)
    step = CStep(ctypes.pointer(span), None if tokens is None else tokens.ctypes.data, 1, threads)
    runner = library().lw_runner_create(family.address, threads)
    assert library().lw_forward(runner, op, 1, step) == ForwardStatus.DONE
    library().lw_runner_destroy(runner)


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
