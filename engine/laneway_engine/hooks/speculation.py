"""Speculation guesses a reply's next tokens from repeats, so that one step can check several."""

from collections.abc import Sequence

from laneway_engine.hooks.base import Hook, Proposal

_NGRAM = 3
_LONGEST_MATCH = 16  # a longer one tells no more


class SpeculationHook(Hook):
    """This hook guesses a lane's next tokens from repeats in its prompt and reply.

    One step then checks several guesses, which speeds decoding up and needs no second model.
    """

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = _NGRAM

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        """Guess that the last three tokens will go on as they did at their latest earlier use.

        The longer the match, the longer the draft, up to `draft_limit`. With no match it is empty.
        """
        end = len(tokens)
        if not draft_limit or end <= _NGRAM:
            return Proposal()
        grams = zip(
            *(tokens[self._indexed - _NGRAM + i : end - _NGRAM + i] for i in range(_NGRAM)),
            strict=True,
        )
        self._after.update(zip(grams, range(self._indexed, end), strict=True))
        self._indexed = end
        if not (source := self._after.get(tuple(tokens[-_NGRAM:]))):
            return Proposal()
        match = _NGRAM
        while (
            match < min(source, _LONGEST_MATCH)
            and tokens[source - match - 1] == tokens[end - match - 1]
        ):
            match += 1
        period = end - source  # a draft may run past the end, round a loop
        return Proposal(
            draft=[tokens[source + i % period] for i in range(min(match - 1, draft_limit))]
        )
