"""The one place where something other than the sampler has a say in a lane's next tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from laneway_abi.processes.plans import AllowDraw, AttachMasks
from laneway_abi.shared_memory.regions import Region
from laneway_engine.sampling.logits import Mask


class Proposal(NamedTuple):
    """Tokens for the coming step, after the lane's own. The step may take only the first few."""

    forced: Sequence[int] = ()  # appended without a draw
    draft: Sequence[int] = ()  # then each kept only if it is the very token that is drawn


class Hook:
    """This one says nothing. Masks and forced tokens depend on `tokens` alone: a lane may move."""

    failure = ""  # once it is set, the lane ends
    draw_number: int | None = None  # of the coming draw, if it is not the index in the reply
    undecided = False  # the next mask is still to come, so the lane keeps its logits and waits

    def ready(self, wait_s: float = 0.0) -> bool:
        """Until it is, the lane sits steps out."""
        return True

    def receive(
        self, order: AttachMasks | AllowDraw, next_region: Callable[[bool], Region]
    ) -> None:
        """Take a message about masks that another process makes. Most hooks are never sent one."""
        raise AssertionError(f"{type(self).__name__} takes no masks from another process")

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        return Proposal()

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        """Which tokens may be drawn next. None allows all."""
        return None
