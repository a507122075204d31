"""Speculation: drafts the tokens that followed the last time the reply said what it is saying."""

from collections.abc import Sequence

from laneway_engine.hooks.base import Hook, Proposal

_GRAM = 3
_LONGEST_MATCH = 16  # a longer one tells no more


class SpeculationHook(Hook):
    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = _GRAM

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        """The longer the match, the likelier it is to go on, so the longer the draft."""
        end = len(tokens)
        if not draft_limit or end <= _GRAM:
            return Proposal()
        grams = zip(
            *(tokens[self._indexed - _GRAM + i : end - _GRAM + i] for i in range(_GRAM)),
            strict=True,
        )
        self._after.update(zip(grams, range(self._indexed, end), strict=True))
        self._indexed = end
        if not (source := self._after.get(tuple(tokens[-_GRAM:]))):
            return Proposal()
        match = _GRAM
        while (
            match < min(source, _LONGEST_MATCH)
            and tokens[source - match - 1] == tokens[end - match - 1]
        ):
            match += 1
        period = end - source  # a draft may run past the end, round a loop
        return Proposal(
            draft=[tokens[source + i % period] for i in range(min(match - 1, draft_limit))]
        )
