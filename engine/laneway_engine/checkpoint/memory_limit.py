"""A model that could never fit in memory is refused, with the weight type that would fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from laneway_abi.protocol.records import WeightType
from laneway_engine.checkpoint.layout import Layout
from laneway_engine.checkpoint.source import Checkpoint
from laneway_engine.contract import LoadError

_LARGEST_FIRST: tuple[WeightType, ...] = ("q8", "q6", "q5", "q4")


class TooLarge(LoadError):
    """A model's weights need more memory than the daemon may use."""


@dataclass(frozen=True)
class MemoryLimit:
    """This is the memory that a model may have. Its fields are as in `Prepare`."""

    memory_bytes: int = 0
    process_bytes: int = 0

    def allows(self, weights_bytes: float) -> bool:
        """Return whether weights of this size fit."""
        return not self.memory_bytes or weights_bytes + self.process_bytes <= self.memory_bytes

    def plan(self, checkpoint: Checkpoint, weights: WeightType) -> Layout:
        """Return a checkpoint's layout, or raise LoadError if it cannot run or is too large."""

        def others() -> dict[str, int]:
            types = _LARGEST_FIRST if layout.table.rounded else ()
            return {f"--weights {it}": Layout.plan(checkpoint, it).least_bytes for it in types}

        layout = Layout.plan(checkpoint, weights)
        self.check(layout.least_bytes, others=others)
        return layout

    def check(
        self,
        weights_bytes: int,
        share_on_disk: float = 0.0,
        others: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        """Raise TooLarge unless weights of this size fit, when a share of them stays on disk.

        `others` gives the size of each other form of the model, of which the best is suggested.
        """
        if self.allows(weights_bytes * (1 - share_on_disk)):
            return
        sizes = others()
        advice = "choose a smaller model" + ("" if sizes else " or weight type")
        if fitting := [(size, name) for name, size in sizes.items() if self.allows(size)]:
            size, name = max(fitting)
            advice = f"{name} would fit, at {size / 1e6:,.0f} MB"
        besides = f" and its processes {self.process_bytes / 1e6:,.0f} MB" * bool(
            self.process_bytes
        )
        raise TooLarge(
            f"it is too large for memory: its weights take {weights_bytes / 1e6:,.0f} MB{besides}, "
            f"and the daemon may use {self.memory_bytes / 1e6:,.0f} MB; {advice}"
        )
