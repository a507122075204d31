"""A lane with external masks gets each of its masks from another process."""

from collections.abc import Callable, Sequence

from laneway_abi.processes.plans import AllowDraw, AttachMasks
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingError, RingReader
from laneway_engine.hooks.base import Hook
from laneway_engine.sampling.logits import Mask


class ExternalMaskHook(Hook):
    """This hook makes each of a lane's draws wait for a token mask from its controller.

    The controller's process writes the mask to a ring, and the daemon announces it with
    `AllowDraw`. The lane grows only by draws; for any other change, the daemon replaces the lane.
    """

    awaiting_mask = True
    _masks: RingReader

    def receive(
        self, order: AttachMasks | AllowDraw, next_region: Callable[[bool], Region]
    ) -> None:
        """Map the controller's ring for `AttachMasks`, or read the next mask for `AllowDraw`.

        If the ring refuses the read, set `failure`, which ends only this lane.
        """
        if isinstance(order, AttachMasks):
            self._masks = RingReader(order.shape, next_region(False))
            return
        self.draw_number, self.awaiting_mask = order.draw, False
        try:
            self._mask = self._masks.read_slot(order.mask)
        except RingError as error:  # another process writes this ring, so fail only this lane
            self._mask, self.failure = b"", str(error)

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        """Return the mask that was last received, and make the next draw wait for a new one."""
        self.awaiting_mask = True
        return self._mask
