"""The sampler's choice is a pure function of the logits, the tokens so far and the settings."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol import options
from laneway_engine.contract import Logits
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.logits import (
    Indices,
    Mask,
    Softmax,
    apply_mask,
    draw_token,
    largest_indices,
    nucleus_indices,
    softmax,
    typical_indices,
)

GREEDY_BELOW = 1e-5
_MAX_TEMPERATURE = 1e6
_BANNED = -1e30  # for a bias of minus infinity: finite, so a row of nothing else still has a peak


def draw_key(seed: int, branch: int, number: int) -> int:
    """Return the 64 random bits for a request's draw of this `number`.

    It is a hash of the arguments, so a request gets the same numbers in any lane or worker.
    `branch` tells apart the forks of a controller.
    """
    digest = hashlib.blake2b(struct.pack("<3Q", seed, branch, number), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class _Candidates:
    """This holds the ids and logits of the tokens still possible during one `Sampler.draw`.

    Stages such as top-k remove some, and penalties change their logits. The effective logits are
    `logits / temperature`, but the division is never carried out, so it cannot overflow.
    """

    def __init__(self, family: KernelFamily, row: Logits) -> None:
        self._family = family
        self._row = row
        self.logits = row
        self.ids: Indices | None = None  # None while they are the whole vocabulary
        self.temperature = 1.0

    def keep(self, indices: Indices) -> None:
        """Discard every candidate except those at `indices`."""
        self.logits = self.logits[indices]
        self.ids = indices if self.ids is None else self.ids[indices]

    def softmax(self) -> Softmax:
        """Return the candidates' softmax at the current temperature."""
        return softmax(self._family, self.logits, 1 / self.temperature)

    def locate_for_update(self, tokens: Indices) -> tuple[Indices, Indices | slice]:
        """Find which of `tokens` are still candidates, so that their logits can be changed.

        Return their indices in `self.logits`, and their indices in `tokens`. The logits are copied
        first if they are still the caller's array.
        """
        if self.logits is self._row:
            self.logits = self._row.copy()
        if self.ids is None:
            return tokens, slice(None)
        _, here, there = np.intersect1d(self.ids, tokens, assume_unique=True, return_indices=True)
        return here, there

    def add_to_logits(self, tokens: Indices, amounts: NDArray[np.float32]) -> None:
        """Add each amount to its token's logit after temperature, if it is still a candidate."""
        here, there = self.locate_for_update(tokens)
        self.logits[here] += amounts[there] * np.float32(self.temperature)

    def token_at(self, index: int) -> int:
        """Return the token id of the candidate at `index`."""
        return index if self.ids is None else int(self.ids[index])


class _TokenCounter:
    """This counts how often each token occurs in a lane, for the `Sampler`'s penalties.

    It counts from index `start` on, and reads each token once, so the list may only grow.
    """

    def __init__(self, start: int) -> None:
        self._seen = start
        self._places: dict[int, int] = {}
        self._tokens = np.empty(0, np.int32)
        self._counts = np.empty(0, np.float32)

    def count(self, tokens: Sequence[int], window: int) -> tuple[Indices, NDArray[np.float32]]:
        """Return the distinct ids and their totals: from `start` on, or in the last `window`."""
        if window:
            distinct, totals = np.unique(np.array(tokens[-window:], np.int32), return_counts=True)
            return distinct, totals.astype(np.float32)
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
    """A sampler draws a `Lane`'s next token from logits, using the request's seed.

    It first applies the request's stages in order, such as temperature, top-k, top-p and penalties.
    """

    def __init__(self, family: KernelFamily, settings: LaneSettings) -> None:
        self._family = family
        self._settings = settings
        self._stages, self._top = settings.chain, 0
        if self._stages and isinstance(last := self._stages[-1], options.TopK):
            self._stages, self._top = self._stages[:-1], last.k  # draw_token does a final top-k
        self._in_sequence = _TokenCounter(0)
        self._in_reply = _TokenCounter(settings.prompt_tokens)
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
        """Draw the token to follow `tokens`, the prompt and reply so far, from the logits `row`.

        `row` is not changed, and a `mask` limits the choice. `number` selects the seeded random
        number, and is by default the new token's index in the reply.
        """
        candidates = _Candidates(self._family, row)
        if mask is not None:
            candidates.logits = apply_mask(row, mask)
        for stage in self._stages:
            self._apply_stage(stage, candidates, tokens)
        if len(candidates.logits) == 1:
            return candidates.token_at(0)
        s = self._settings
        key = draw_key(
            s.seed, s.branch, len(tokens) - s.prompt_tokens if number is None else number
        )
        logits, scale = candidates.logits, 1 / candidates.temperature
        top = self._top if self._top < len(logits) else 0
        return draw_token(self._family, logits, candidates.ids, top, scale, key)

    def _apply_stage(self, stage: options.Stage, c: _Candidates, tokens: Sequence[int]) -> None:
        """Apply one sampling stage, such as top-k or a penalty, to the tokens still possible."""
        match stage:
            case options.Temperature(t) if t * c.temperature < GREEDY_BELOW:
                c.keep(largest_indices(c.logits, 1))
            case options.Temperature(t):
                c.temperature = min(t * c.temperature, _MAX_TEMPERATURE)
            case options.TopK(k) if 0 < k < len(c.logits):
                c.keep(largest_indices(c.logits, k))
            case options.TopP(p) if p < 1:
                c.keep(nucleus_indices(c.softmax(), p))
            case options.MinP(p) if p > 0:
                c.keep(np.flatnonzero(c.softmax().weights >= p))
            case options.TypicalP(p) if p < 1:
                c.keep(typical_indices(c.softmax(), p))
            case options.LogitBias():
                c.add_to_logits(*self._biases[id(stage)])
            case options.RepetitionPenalty(penalty, window):
                here, _ = c.locate_for_update(self._in_sequence.count(tokens, window)[0])
                seen = c.logits[here].astype(np.float64)
                changed = np.where(seen > 0, seen / penalty, seen * penalty).clip(_BANNED, -_BANNED)
                c.logits[here] = np.where(np.isinf(seen), seen, changed)  # what is masked stays so
            case options.PresencePenalty(penalty, window):
                seen_tokens, counts = self._in_reply.count(tokens, window)
                c.add_to_logits(seen_tokens, np.full_like(counts, -penalty))
            case options.FrequencyPenalty(penalty, window):
                seen_tokens, counts = self._in_reply.count(tokens, window)
                c.add_to_logits(seen_tokens, counts * np.float32(-penalty))
