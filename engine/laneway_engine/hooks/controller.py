"""The hook of a lane under a controller, whose masks come from another process."""

from collections.abc import Sequence

from laneway_abi.processes.plans import AllowDraw
from laneway_abi.shared_memory.rings import RingError, RingReader
from laneway_engine.hooks.base import Hook
from laneway_engine.sampling.vocabulary import Mask


class ControllerHook(Hook):
    """It only ever draws. For any other change, the daemon puts a new lane in this one's place."""

    undecided = True
    masks: RingReader

    def steer(self, steer: AllowDraw) -> None:
        self.draw_number, self.undecided = steer.draw, False
        try:
            self._mask = self.masks.read_slot(steer.mask)
        except RingError as error:  # the controller's process writes this ring, so it is to blame
            self._mask, self.failure = b"", str(error)

    def mask(self, tokens: Sequence[int]) -> Mask | None:
        self.undecided = True
        return self._mask
