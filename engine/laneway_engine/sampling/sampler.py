"""The sampler chain: a pure function of the logits, the tokens so far and the settings."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol import options
from laneway_engine.contract import Logits
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.vocabulary import (
    Indices,
    Mask,
    Softmax,
    draw,
    largest,
    masked,
    nucleus,
    softmax,
)

GREEDY_BELOW = 1e-5
_HOTTEST = 1e6
_BANNED = -1e30  # for a bias of minus infinity: finite, so a row of nothing else still has a peak


def uniform(seed: int, branch: int, number: int) -> float:
    """Draw `number` of a request, in [0, 1). It has no state, so a lane can go on anywhere."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, branch, number), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class _Candidates:
    """The tokens still in the running. Their logits are `logits / temperature`.

    The division is never carried out, so it costs nothing and cannot overflow.
    """

    def __init__(self, family: KernelFamily, row: Logits) -> None:
        self._family = family
        self._row = row
        self.logits = row
        self.ids: Indices | None = None  # None while they are the whole vocabulary
        self.temperature = 1.0

    def keep(self, indices: Indices) -> None:
        self.logits = self.logits[indices]
        self.ids = indices if self.ids is None else self.ids[indices]

    def softmax(self) -> Softmax:
        return softmax(self._family, self.logits, 1 / self.temperature)

    def find(self, tokens: Indices) -> tuple[Indices, Indices | slice]:
        """Where those of `tokens` that remain are, here and in `tokens`, so as to change them."""
        if self.logits is self._row:
            self.logits = self._row.copy()
        if self.ids is None:
            return tokens, slice(None)
        _, here, there = np.intersect1d(self.ids, tokens, assume_unique=True, return_indices=True)
        return here, there

    def add(self, tokens: Indices, amounts: NDArray[np.float32]) -> None:
        here, there = self.find(tokens)
        self.logits[here] += amounts[there] * np.float32(self.temperature)

    def token(self, index: int) -> int:
        return index if self.ids is None else int(self.ids[index])


class _Tally:
    """How often each token occurs in a list that only grows, from index `start`."""

    def __init__(self, start: int) -> None:
        self._seen = start
        self._places: dict[int, int] = {}
        self._tokens = np.empty(0, np.int32)
        self._counts = np.empty(0, np.float32)

    def update(self, tokens: Sequence[int]) -> tuple[Indices, NDArray[np.float32]]:
        places = [self._places.setdefault(t, len(self._places)) for t in tokens[self._seen :]]
        if len(self._places) > len(self._tokens):
            room = (0, len(self._places))
            self._tokens, self._counts = np.pad(self._tokens, room), np.pad(self._counts, room)
        if places:
            self._tokens[places] = tokens[self._seen :]
            np.add.at(self._counts, places, 1)
        self._seen = len(tokens)
        return self._tokens[: len(self._places)], self._counts[: len(self._places)]


class Sampler:
    def __init__(self, family: KernelFamily, settings: LaneSettings) -> None:
        self._family = family
        self._settings = settings
        self._stages, self._top = settings.chain, 0
        if self._stages and isinstance(last := self._stages[-1], options.TopK):
            self._stages, self._top = self._stages[:-1], last.k  # the draw itself does that
        self._in_sequence = _Tally(0)
        self._in_reply = _Tally(settings.prompt_tokens)
        self._biases = {
            id(stage): (
                np.array(list(stage.bias), np.int32),
                np.maximum(list(stage.bias.values()), _BANNED).astype(np.float32),
            )
            for stage in settings.chain
            if isinstance(stage, options.LogitBias)
        }

    def draw(
        self,
        row: Logits,
        tokens: Sequence[int],
        mask: Mask | None = None,
        number: int | None = None,
    ) -> int:
        """The token to follow `tokens`, the prompt and the reply. `row` is not changed."""
        candidates = _Candidates(self._family, row)
        if mask is not None:
            candidates.logits = masked(row, mask)
        for stage in self._stages:
            self._apply(stage, candidates, tokens)
        if len(candidates.logits) == 1:
            return candidates.token(0)
        s = self._settings
        chance = uniform(
            s.seed, s.branch, len(tokens) - s.prompt_tokens if number is None else number
        )
        logits, scale = candidates.logits, 1 / candidates.temperature
        top = self._top if self._top < len(logits) else 0
        return candidates.token(draw(self._family, logits, top, scale, chance))

    def _apply(self, stage: options.Stage, c: _Candidates, tokens: Sequence[int]) -> None:
        match stage:
            case options.Temperature(t) if t * c.temperature < GREEDY_BELOW:
                c.keep(largest(c.logits, 1))
            case options.Temperature(t):
                c.temperature = min(t * c.temperature, _HOTTEST)
            case options.TopK(k) if 0 < k < len(c.logits):
                c.keep(largest(c.logits, k))
            case options.TopP(p) if p < 1:
                c.keep(nucleus(c.softmax(), p))
            case options.MinP(p) if p > 0:
                c.keep(np.flatnonzero(c.softmax().weights >= p))
            case options.LogitBias():
                c.add(*self._biases[id(stage)])
            case options.RepetitionPenalty(penalty):
                here, _ = c.find(self._in_sequence.update(tokens)[0])
                seen = c.logits[here].astype(np.float64)
                changed = np.where(seen > 0, seen / penalty, seen * penalty).clip(_BANNED, -_BANNED)
                c.logits[here] = np.where(np.isinf(seen), seen, changed)  # what is masked stays so
            case options.PresencePenalty(penalty):
                seen_tokens, counts = self._in_reply.update(tokens)
                c.add(seen_tokens, np.full_like(counts, -penalty))
            case options.FrequencyPenalty(penalty):
                seen_tokens, counts = self._in_reply.update(tokens)
                c.add(seen_tokens, counts * np.float32(-penalty))
