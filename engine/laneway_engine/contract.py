"""What a worker needs from an engine. It speaks of sequences, and knows nothing of lanes."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from laneway_abi.processes.plans import EngineInfo

if TYPE_CHECKING:  # the packer imports this, and a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

Logits: TypeAlias = "NDArray[np.float32]"


class LoadError(Exception):
    """A model that cannot be used. The message is for the operator."""


def check_context(asked: int | None, trained: int) -> None:
    if asked and asked > trained:
        raise LoadError(f"--context {asked} is more than the model's {trained}")


class Span(NamedTuple):
    """Tokens to append to a sequence, which is created if it is new."""

    sequence: int
    tokens: Sequence[int]
    logit_rows: int  # logits are wanted after this many of the last tokens


class Engine(Protocol):
    info: EngineInfo

    @property
    def pages_used(self) -> int: ...

    def length(self, sequence: int) -> int: ...

    def fork(self, source: int, target: int, length: int) -> None: ...

    def cut(self, sequence: int, length: int) -> None: ...

    def drop(self, sequence: int) -> None: ...

    def focus(self, sequences: Collection[int]) -> None:
        """The coming steps are for these sequences. Any other may be moved out of their way."""

    def audit(self) -> None:
        """Raises if the engine's own accounts are wrong."""

    def step(
        self, spans: Sequence[Span], interrupt_address: int | None = None, spare_core_s: float = 0.0
    ) -> "Logits | None":
        """One forward pass. Its rows, in the spans' order, are good until the next step.

        If the 64-bit word at `interrupt_address` stops being 0, the engine may give up and return
        None, with every sequence as it was. For `spare_core_s`, another process will need a core.
        """
