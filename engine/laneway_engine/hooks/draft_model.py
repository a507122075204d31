"""A small model guesses a lane's next tokens, so that one step of the large one can check several.

It draws with the lane's own random numbers, so it agrees often at any temperature. A guess never
changes a reply, so the small model need not be exact, and it reads only the end of a long prompt.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol import options as o
from laneway_engine.contract import Engine, Logits, Span
from laneway_engine.hooks.base import Hook, Proposal
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.logits import softmax
from laneway_engine.sampling.sampler import Sampler

WINDOW_STRIDE = 512  # the small model sees between one and two times as many of the last tokens
LONGEST_DRAFT = 8
CATCH_UP_TOKENS = 32  # the most that it reads before one of the large model's steps
SEQUENCES = 2  # it drafts for one lane at a time, so with more lanes it would not pay
LEAST_ROOM = 4  # for drafts in a step, which leaves that only while it has few lanes
_SURE_REPEAT = 4  # a draft of this length from a repeat is taken instead
_CONFIDENCE_BANDS = 5
_SMOOTHING = 0.02
_PROBE_EVERY = 16  # steps, while drafts do not pay
_STATELESS_STAGES = (o.Temperature, o.TopK, o.TopP, o.MinP, o.TypicalP)


class DraftCosts(NamedTuple):
    """These are the times to guess a token and to check one more, in steps of the large model."""

    guess: float
    check: float


class _Guess(NamedTuple):
    """This is a drafted token, and the band of the small model's probability for it."""

    token: int
    band: int


class DraftModel:
    """This runs a worker's small model, and learns how often its guesses are right.

    Its few sequences outlast their lanes, so that a chat's next turn finds its own.
    """

    def __init__(
        self, engine: Engine, family: KernelFamily, costs: DraftCosts, vocabulary: int
    ) -> None:
        self.family, self._engine, self._costs = family, engine, costs
        self._vocabulary = min(vocabulary, engine.info.vocabulary)
        self._sequences: dict[int, list[int]] = {}  # the least recently used first
        self._numbers = itertools.count(1)
        # The share of guesses that were right: in each band of probability, and in all.
        self._by_band = [(band + 1) / (_CONFIDENCE_BANDS + 1) for band in range(_CONFIDENCE_BANDS)]
        self._overall = 0.6
        self._skipped = 0

    def record(self, guess: _Guess, is_right: bool) -> None:
        """Learn whether a guess was the token that the large model drew."""
        self._by_band[guess.band] += _SMOOTHING * (is_right - self._by_band[guess.band])
        self._overall += _SMOOTHING * (is_right - self._overall)

    def guess(
        self, tokens: Sequence[int], sampler: Sampler, generated: int, limit: int
    ) -> list[_Guess]:
        """Return up to `limit` guesses, for as long as one more is likely to repay its time.

        `generated` of the `tokens` are the reply. A long prompt is read only once the reply is long
        enough to suggest that it will go on.
        """
        worth = 1 + self._overall / 2  # about the tokens that a step's time gives
        self._skipped += 1
        if self._overall < worth * sum(self._costs) and self._skipped < _PROBE_EVERY:
            return []
        start = max(0, len(tokens) // WINDOW_STRIDE - 1) * WINDOW_STRIDE
        window = [token if token < self._vocabulary else 0 for token in tokens[start:]]
        number, known = self._sequence_for(window)
        if len(window) - known > CATCH_UP_TOKENS * max(1, generated):
            return []
        new = window[known : known + CATCH_UP_TOKENS]
        row = self._step(number, new)
        self._sequences[number] += new
        if known + len(new) < len(window):
            return []

        self._engine.fork(number, scratch := next(self._numbers), len(window))
        guesses: list[_Guess] = []
        chance, self._skipped = 1.0, 0  # the first is the chance that all so far are right
        while (weights := softmax(self.family, row)).total > 0:  # or its weights are damaged
            token = sampler.draw(row, (), number=generated + len(guesses))
            band = int(_CONFIDENCE_BANDS * float(weights.weights[token]) / weights.total)
            guesses.append(_Guess(token, min(band, _CONFIDENCE_BANDS - 1)))
            chance *= self._by_band[guesses[-1].band]
            pays = chance * self._overall > worth * sum(self._costs)
            if not pays or len(guesses) == min(limit, LONGEST_DRAFT):
                break
            row = self._step(scratch, [token])
        self._engine.drop(scratch)
        return guesses

    def _step(self, sequence: int, tokens: list[int]) -> Logits:
        """Append tokens to a sequence, and return the logits of those that both models know."""
        logits = self._engine.step([Span(sequence, tokens, 1)])
        assert logits is not None
        row: Logits = logits[0, : self._vocabulary]
        return row

    def _sequence_for(self, window: list[int]) -> tuple[int, int]:
        """Return a sequence that is a proper prefix of `window`, and its length."""
        best, longest = 0, 0
        for number, held in self._sequences.items():
            shared = _shared_length(held, window[:-1])
            is_whole = shared == len(held)
            if (is_whole or self._engine.info.can_cut) and shared + is_whole > longest:
                best, longest = number, shared
        if best and longest == len(self._sequences[best]):
            self._sequences[best] = self._sequences.pop(best)
            return best, longest
        if len(self._sequences) == SEQUENCES:  # `best` may be another lane's, so it is not cut
            self._engine.drop(oldest := next(it for it in self._sequences if it != best))
            del self._sequences[oldest]
        self._sequences[new := next(self._numbers)] = window[:longest]
        if longest:
            self._engine.fork(best, new, longest)
        return new, longest


class DraftModelHook(Hook):
    """This hook drafts a lane's tokens by the `DraftModel`, unless `repeats` has a sure draft."""

    def __init__(self, model: DraftModel, settings: LaneSettings, repeats: Hook) -> None:
        chain = [stage for stage in settings.chain if isinstance(stage, _STATELESS_STAGES)]
        self._sampler = Sampler(model.family, replace(settings, chain=list(chain)))
        self._model, self._repeats, self._prompt_tokens = model, repeats, settings.prompt_tokens
        self._guesses: list[_Guess] = []
        self._guessed_at = 0

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        """Learn from the last draft, and return the next."""
        if self._guesses and len(tokens) == self._guessed_at:  # its step was interrupted
            return Proposal(draft=[guess.token for guess in self._guesses])
        for guess, drawn in zip(self._guesses, tokens[self._guessed_at :], strict=False):
            self._model.record(guess, guess.token == drawn)
            if guess.token != drawn:
                break
        self._guesses, self._guessed_at = [], len(tokens)
        repeat = self._repeats.propose(tokens, draft_limit)
        if draft_limit >= LEAST_ROOM and len(repeat.draft) < _SURE_REPEAT:
            generated = len(tokens) - self._prompt_tokens
            self._guesses = self._model.guess(tokens, self._sampler, generated, draft_limit)
        return Proposal(draft=[guess.token for guess in self._guesses] or repeat.draft)


def _shared_length(a: list[int], b: list[int]) -> int:
    """Return how many tokens two lists share at their start."""
    if a == b[: len(a)]:
        return len(a)
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
