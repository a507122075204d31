"""These functions each pass over a whole row of logits, without sorting it."""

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
    """This is the result of `softmax`: a weight for each token, with the likeliest at 1.

    A token's probability is its weight divided by `total`. `peak` is the largest logit.
    """

    weights: NDArray[np.float32]
    total: float
    peak: float

    @property
    def log_normaliser(self) -> float:
        """Return what to subtract from a logit to get its log-probability, at temperature 1."""
        return self.peak + math.log(self.total)


def _address(values: Logits) -> int:
    """Return the memory address of an array's first value.

    This is far quicker than NumPy's `ctypes`, when a step has just emptied the CPU's caches.
    """
    return addressof(c_float.from_buffer(values.data))


def only_token(token: int, vocabulary: int) -> Mask:
    """Return the mask that allows one token."""
    return (1 << token).to_bytes(-(-vocabulary // 8), "little")


def apply_mask(logits: Logits, mask: Mask) -> Logits:
    """Return a copy of the logits, with minus infinity for each token that the mask forbids.

    The mask has a bit for each token, and 1 allows it. Raise ValueError if it is too short.
    """
    if 8 * len(mask) < len(logits):
        raise ValueError(f"a mask of {len(mask)} bytes is too short for {len(logits)} tokens")
    out = np.empty_like(logits)
    library().lw_mask(_address(out), _address(logits), mask, len(logits))
    return out


def softmax(family: KernelFamily, logits: Logits, scale: float = 1.0) -> Softmax:
    """Return the softmax of the logits times `scale`, as weights and their total."""
    weights, peak = np.empty(len(logits), np.float32), c_float()
    total = library().lw_exponentiate(
        family.address, _address(weights), _address(logits), len(logits), scale, peak
    )
    return Softmax(weights, total, peak.value)


def largest_indices(values: Logits, k: int) -> Indices:
    """Return the indices of the `k` largest values, largest first. The earlier wins a tie."""
    indices = np.empty(min(k, len(values)), np.int32)
    if len(indices):
        library().lw_largest(_address(values), len(values), len(indices), indices.ctypes.data)
    return indices


def nucleus_indices(distribution: Softmax, p: float) -> Indices:
    """Return the indices that top-p keeps: the fewest whose probabilities add up to `p`.

    They are not in order. To avoid a full sort, weights are grouped by their floats' top bits, and
    only the group in which the sum passes `p` is sorted.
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


def typical_indices(distribution: Softmax, p: float) -> Indices:
    """Return the indices that typical sampling keeps, and at least one.

    They are those whose surprise is nearest the entropy, until their probabilities add up to `p`.
    """
    possible = np.flatnonzero(distribution.weights)
    chances = distribution.weights[possible] / np.float64(distribution.total)
    surprises = -np.log(chances)
    order = np.argsort(np.abs(surprises - (chances * surprises).sum()), kind="stable")
    return possible[order[: np.searchsorted(chances[order].cumsum(), p) + 1]]


def draw_token(
    family: KernelFamily, logits: Logits, ids: Indices | None, top: int, scale: float, key: int
) -> int:
    """Draw a token from the softmax of the `top` largest logits times `scale`, or of all at 0.

    `ids` are the logits' tokens, unless those are all. Each token's luck follows from `key` alone.
    """
    scratch = (c_float * (2 * top or len(logits)))()
    tokens = None if ids is None else ids.astype(np.int32).tobytes()
    return int(
        library().lw_draw(
            family.address, _address(logits), tokens, len(logits), top, scale, key, scratch
        )
    )


def encode_logprobs(family: KernelFamily, logits: Logits, token: int, top: int) -> list[int]:
    """Return the log-probabilities of `token` and the `top` likeliest tokens, as 32-bit words.

    The layout is that of a LaneStep's scores slot: the floats' bits, and then the top tokens' ids.
    """
    ids = largest_indices(logits, top)
    logprobs = logits[[token, *ids]] - np.float64(softmax(family, logits).log_normaliser)
    return [*logprobs.astype(np.float32).view(np.uint32).tolist(), *ids.tolist()]
