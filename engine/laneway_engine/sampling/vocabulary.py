"""Passes over a whole row of logits. None of them sorts it."""

import math
from ctypes import addressof, c_float
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneway_engine.contract import Logits
from laneway_engine.kernels.binding import KernelFamily, library

Mask = bytes  # a bit for each token, the least significant first; 1 allows it
Indices = NDArray[np.int32] | NDArray[np.intp]


class Softmax(NamedTuple):
    """Probabilities before division by `total`: the likeliest has weight 1."""

    weights: NDArray[np.float32]
    total: float
    peak: float

    @property
    def log_normaliser(self) -> float:
        return self.peak + math.log(self.total)


def _address(values: Logits) -> int:
    """Far quicker than NumPy's `ctypes`, when a step has just emptied the CPU's caches."""
    return addressof(c_float.from_buffer(values.data))


def masked(logits: Logits, mask: Mask) -> Logits:
    if 8 * len(mask) < len(logits):
        raise ValueError(f"a mask of {len(mask)} bytes is too short for {len(logits)} tokens")
    out = np.empty_like(logits)
    library().lw_mask(_address(out), _address(logits), mask, len(logits))
    return out


def softmax(family: KernelFamily, logits: Logits, scale: float = 1.0) -> Softmax:
    weights, peak = np.empty(len(logits), np.float32), c_float()
    total = library().lw_exponentiate(
        family.address, _address(weights), _address(logits), len(logits), scale, peak
    )
    return Softmax(weights, total, peak.value)


def largest(values: Logits, k: int) -> Indices:
    """Largest first. Of equal values, the earlier wins."""
    indices = np.empty(min(k, len(values)), np.int32)
    if len(indices):
        library().lw_largest(_address(values), len(values), len(indices), indices.ctypes.data)
    return indices


def nucleus(distribution: Softmax, p: float) -> Indices:
    """The fewest of the likeliest whose probabilities add up to `p`.

    A float's top bits put it in a narrow band. Bands are taken whole from the top, and only the one
    in which the sum passes `p` is sorted.
    """
    wanted = p * distribution.total
    negligible = (distribution.total - wanted) / len(distribution.weights)
    indices = np.flatnonzero(distribution.weights >= min(negligible, 1.0))
    weights = distribution.weights[indices]
    bands = (np.float32(1).view(np.int32) >> 19) - (weights.view(np.int32) >> 19)
    sums = np.bincount(bands, weights).cumsum()
    last = int(np.searchsorted(sums[:-1], wanted))
    edge = np.flatnonzero(bands == last)
    edge = edge[np.argsort(-weights[edge], kind="stable")]
    running = weights[edge].cumsum(dtype=np.float64) + (sums[last - 1] if last else 0)
    taken = edge[: np.searchsorted(running, wanted) + 1]
    return np.concatenate([indices[bands < last], indices[taken]])


def draw(family: KernelFamily, logits: Logits, top: int, scale: float, uniform: float) -> int:
    """From the softmax of the `top` largest, or of all for 0."""
    scratch = (c_float * (2 * top or len(logits)))()
    return int(
        library().lw_draw(
            family.address, _address(logits), len(logits), top, scale, uniform, scratch
        )
    )


def score_words(family: KernelFamily, logits: Logits, token: int, top: int) -> list[int]:
    """A token's log-probability and the likeliest `top`, laid out as a LaneStep's scores slot."""
    ids = largest(logits, top)
    logprobs = logits[[token, *ids]] - np.float64(softmax(family, logits).log_normaliser)
    return [*logprobs.astype(np.float32).view(np.uint32).tolist(), *ids.tolist()]
