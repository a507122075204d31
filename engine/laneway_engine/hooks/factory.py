"""Makes each lane's hook."""

from collections.abc import Sequence

from laneway_abi.processes.plans import LaneSettings, Spellings
from laneway_engine.hooks.base import Hook
from laneway_engine.hooks.controller import ControllerHook
from laneway_engine.hooks.speculation import SpeculationHook


class HookFactory:
    """llguidance is imported with the first grammar, so that a restart does not wait for it."""

    def __init__(self, vocabulary: int, *, speculate: bool) -> None:
        self._vocabulary, self._speculate = vocabulary, speculate

    def learn(self, spellings: Spellings) -> None:
        from laneway_engine.hooks.grammar import grammar_tokenizer

        self._tokenizer = grammar_tokenizer(spellings, self._vocabulary)

    def new(self, settings: LaneSettings, tokens: Sequence[int]) -> Hook:
        if settings.external_masks:
            return ControllerHook()
        drafter = SpeculationHook() if self._speculate else Hook()
        if settings.grammar is None:
            return drafter
        from laneway_engine.hooks.grammar import GrammarHook

        return GrammarHook(
            self._tokenizer, settings.grammar, tokens, settings.prompt_tokens, drafter
        )
