"""The one place where something other than the sampler has a say in a lane's next tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from laneway_engine.sampling.sampler import Mask


class Proposal(NamedTuple):
    """Tokens for the coming step, after the lane's own. The step may take only the first few."""

    forced: Sequence[int] = ()  # appended without a draw
    draft: Sequence[int] = ()  # then each kept only if it is the very token that is drawn


class Hook(Protocol):
    """Masks and forced tokens must depend on `tokens` alone, since a lane may move."""

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal: ...

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        """Which tokens may be drawn next. None allows all."""
