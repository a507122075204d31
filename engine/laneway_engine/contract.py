"""The contract says what a worker needs from an engine, in terms of sequences and not lanes."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from laneway_abi.processes.plans import EngineInfo

if TYPE_CHECKING:  # the packer imports this, and a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

Logits: TypeAlias = "NDArray[np.float32]"


class LoadError(Exception):
    """A model cannot be loaded, for a reason that the message gives to the operator."""


def check_context(asked: int | None, trained: int) -> None:
    """Raise LoadError if the context length asked for is more than the model was trained for."""
    if asked and asked > trained:
        raise LoadError(f"--context {asked} is more than the model's {trained}")


class Span(NamedTuple):
    """A span is the tokens that one step appends to a sequence, which is created if it is new."""

    sequence: int
    tokens: Sequence[int]
    logit_rows: int  # logits are wanted after this many of the last tokens


class Engine(Protocol):
    """An engine runs a model's forward pass, and holds the keys and values (KV) of sequences."""

    info: EngineInfo

    @property
    def pages_used(self) -> int:
        """Return the number of KV pages that sequences hold."""

    def length(self, sequence: int) -> int:
        """Return the number of tokens in a sequence, or 0 if it does not exist."""

    def fork(self, source: int, target: int, length: int) -> None:
        """Create the sequence `target` from the first `length` tokens of `source`."""

    def cut(self, sequence: int, length: int) -> None:
        """Shorten a sequence to its first `length` tokens, as far as `info` says that it can."""

    def drop(self, sequence: int) -> None:
        """Delete a sequence, if it exists, and free the pages that only it holds."""

    def focus(self, sequences: Collection[int]) -> None:
        """Declare which sequences the coming steps are for.

        The engine may move any other sequence out of their way.
        """

    def audit(self) -> None:
        """Raise an error if the engine's accounts of its sequences and pages are wrong."""

    def step(
        self, spans: Sequence[Span], interrupt_address: int | None = None, spare_core_s: float = 0.0
    ) -> "Logits | None":
        """Run one forward pass that appends each span to its sequence, and return the logits.

        The rows are in the spans' order, and are valid until the next step.

        If the 64-bit word at `interrupt_address` stops being 0, the engine may give up and return
        None, with every sequence as it was. For the first `spare_core_s` seconds, another process
        will need a core.
        """
