"""A worker makes each lane's hook from the lane's settings."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from laneway_abi.processes.plans import LaneSettings, Spellings
from laneway_engine.hooks.base import Hook
from laneway_engine.hooks.digits import DigitLimit
from laneway_engine.hooks.draft_model import DraftModel, DraftModelHook
from laneway_engine.hooks.external_masks import ExternalMaskHook
from laneway_engine.hooks.reasoning_limit import ReasoningLimitHook
from laneway_engine.hooks.speculation import SpeculationHook

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class HookFactory:
    """This builds each new lane's `Hook` for a `Worker`, and keeps the tokenizer for grammars.

    llguidance is imported with the first grammar, so that a restart does not wait for it.
    """

    def __init__(
        self, vocabulary: int, *, speculate: bool, draft_model: DraftModel | None = None
    ) -> None:
        self._vocabulary, self._speculate, self._draft_model = vocabulary, speculate, draft_model

    def load_spellings(self, spellings: Spellings) -> None:
        """Take each token's bytes, which some hooks need."""
        self._spellings, size = spellings, self._vocabulary
        self._token_bytes = (spellings.token_bytes + [b""] * size)[:size]

    def create(self, settings: LaneSettings, tokens: Sequence[int]) -> Hook:
        """Return the hook for a new lane, according to its settings.

        That is an `ExternalMaskHook`, or else each of these that applies, around the one before:
        `SpeculationHook`, `DraftModelHook`, `GrammarHook` and `ReasoningLimitHook`. The last two
        need an earlier call of `load_spellings`.
        """
        if settings.external_masks:
            return ExternalMaskHook()
        hook, prompt_tokens = (
            SpeculationHook() if self._speculate else Hook(),
            settings.prompt_tokens,
        )
        if self._draft_model:
            hook = DraftModelHook(self._draft_model, settings, hook)
        if settings.grammar is not None:
            from laneway_engine.hooks.grammar import GrammarHook

            limit = self._digit_limit if settings.bounds_numbers else None
            hook = GrammarHook(
                self._tokenizer, settings.grammar, tokens, prompt_tokens, hook, limit
            )
        if settings.reasoning_limit:
            return ReasoningLimitHook(
                settings.reasoning_limit, self._token_bytes, prompt_tokens, hook
            )
        return hook

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """Return the tokenizer that all of this worker's grammars share."""
        from laneway_engine.hooks.grammar import grammar_tokenizer

        return grammar_tokenizer(self._spellings, self._vocabulary)

    @cached_property
    def _digit_limit(self) -> DigitLimit:
        """Return the limit that all of this worker's schemas share."""
        return DigitLimit(self._token_bytes)
