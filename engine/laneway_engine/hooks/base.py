"""A hook is the one way in which anything but the sampler affects a lane's next tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from laneway_abi.processes.plans import AllowDraw, AttachMasks
from laneway_abi.shared_memory.regions import Region
from laneway_engine.sampling.logits import Mask


class Proposal(NamedTuple):
    """This is the result of `Hook.propose`: tokens to append to a lane in the coming step.

    `forced` tokens are accepted without a draw. `draft` tokens are guesses, each kept only if the
    sampler draws it too. The step may take only the first few.
    """

    forced: Sequence[int] = ()  # appended without a draw
    draft: Sequence[int] = ()  # then each kept only if it is the very token that is drawn


class Hook:
    """A hook gives a lane masks of allowed tokens, forced tokens, and drafts (guessed tokens).

    This base class gives none, and `HookFactory` picks it or a subclass for each lane. Masks and
    forced tokens must depend on `tokens` alone, because a request may move to another lane or
    worker.
    """

    failure = ""  # why the hook cannot go on; once it is set, the lane ends
    draw_number: int | None = None  # of the coming draw, if it is not the index in the reply
    awaiting_mask = False  # the next mask is yet to come: the lane keeps its logits and waits

    def ready(self, wait_s: float = 0.0) -> bool:
        """Return whether the lane may take steps, after waiting up to `wait_s` for that."""
        return True

    def receive(
        self, order: AttachMasks | AllowDraw, next_region: Callable[[bool], Region]
    ) -> None:
        """Take an `AttachMasks` or `AllowDraw` message, which brings a controller's masks.

        Only `ExternalMaskHook` accepts them, and any other hook raises AssertionError.
        """
        raise AssertionError(f"{type(self).__name__} takes no masks from another process")

    def propose(self, tokens: Sequence[int], draft_limit: int) -> Proposal:
        """Return the tokens forced after `tokens`, and up to `draft_limit` guessed ones."""
        return Proposal()

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        """Return the mask of the tokens that may be drawn after `tokens`, or None to allow all."""
        return None
