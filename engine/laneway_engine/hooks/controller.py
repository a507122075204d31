"""The hook of a lane under a controller, whose masks come from another process."""

from collections.abc import Callable, Sequence

from laneway_abi.processes.plans import AllowDraw, AttachMasks
from laneway_abi.shared_memory.regions import Region
from laneway_abi.shared_memory.rings import RingError, RingReader
from laneway_engine.hooks.base import Hook
from laneway_engine.sampling.logits import Mask


class ControllerHook(Hook):
    """It only ever draws. For any other change, the daemon puts a new lane in this one's place."""

    undecided = True
    _masks: RingReader

    def receive(
        self, order: AttachMasks | AllowDraw, next_region: Callable[[bool], Region]
    ) -> None:
        """Map the controller's ring of masks, or read from it the mask for the next draw."""
        if isinstance(order, AttachMasks):
            self._masks = RingReader(order.shape, next_region(False))
            return
        self.draw_number, self.undecided = order.draw, False
        try:
            self._mask = self._masks.read_slot(order.mask)
        except RingError as error:  # the controller's process writes this ring, so it is to blame
            self._mask, self.failure = b"", str(error)

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        self.undecided = True
        return self._mask
