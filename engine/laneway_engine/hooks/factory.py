"""A worker makes each lane's hook from the lane's settings."""

from collections.abc import Sequence

from laneway_abi.processes.plans import LaneSettings, Spellings
from laneway_engine.hooks.base import Hook
from laneway_engine.hooks.external_masks import ExternalMaskHook
from laneway_engine.hooks.speculation import SpeculationHook


class HookFactory:
    """This builds each new lane's `Hook` for a `Worker`, and keeps the tokenizer for grammars.

    llguidance is imported with the first grammar, so that a restart does not wait for it.
    """

    def __init__(self, vocabulary: int, *, speculate: bool) -> None:
        self._vocabulary, self._speculate = vocabulary, speculate

    def load_spellings(self, spellings: Spellings) -> None:
        """Build the tokenizer that all of this worker's grammars share, from each token's bytes."""
        from laneway_engine.hooks.grammar import grammar_tokenizer

        self._tokenizer = grammar_tokenizer(spellings, self._vocabulary)

    def create(self, settings: LaneSettings, tokens: Sequence[int]) -> Hook:
        """Return the hook for a new lane, according to its settings.

        The first that applies wins: `ExternalMaskHook`, `GrammarHook`, `SpeculationHook`, or a
        plain `Hook`. A grammar needs an earlier call of `load_spellings`.
        """
        if settings.external_masks:
            return ExternalMaskHook()
        drafter = SpeculationHook() if self._speculate else Hook()
        if settings.grammar is None:
            return drafter
        from laneway_engine.hooks.grammar import GrammarHook

        return GrammarHook(
            self._tokenizer, settings.grammar, tokens, settings.prompt_tokens, drafter
        )
