"""The contract says what a worker needs from an engine, in terms of sequences and not lanes."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from laneway_abi.processes.plans import EngineInfo, InputMarks

if TYPE_CHECKING:  # the packer imports this, and a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

Logits: TypeAlias = "NDArray[np.float32]"


class LoadError(Exception):
    """The packer or a worker raises this when a model cannot be downloaded, packed or loaded.

    Its message is sent to the daemon, and is written for the operator.
    """


class Unsupported(LoadError):
    """A model is sound, but the native engine lacks something that it needs.

    The message names what is lacking. llama.cpp may still run the model, if it is a GGUF.
    """


def check_context(asked: int | None, trained: int) -> None:
    """Raise LoadError if the context length asked for is more than the model was trained for."""
    if asked and asked > trained:
        raise LoadError(f"--context {asked} is more than the model's {trained}")


class Span(NamedTuple):
    """A span is one sequence's input to `Engine.step`: the tokens to append to that sequence.

    `logit_rows` says how many of the last tokens need logits. A new sequence is created. A model
    that pools gives its one row for an input in place of the last token's logits.
    """

    sequence: int
    tokens: Sequence[int]
    logit_rows: int  # logits are wanted after this many of the last tokens
    marks: InputMarks | None = None  # of an input that is pooled


class Engine(Protocol):
    """This interface lets a worker run forward passes, and keep the KV of numbered sequences.

    `NativeEngine` and `GgufEngine` implement it. It knows nothing of lanes or sampling.
    """

    info: EngineInfo

    @property
    def pages_used(self) -> int:
        """Return the number of KV pages that sequences hold, with the cost of their states."""

    def length(self, sequence: int) -> int:
        """Return the number of tokens in a sequence, or 0 if it does not exist."""

    def fork(self, source: int, target: int, length: int) -> None:
        """Create the sequence `target` from the first `length` tokens of `source`."""

    def cut(self, sequence: int, length: int) -> None:
        """Shorten a sequence to its first `length` tokens.

        `info.can_cut` and `info.can_undo` say which cuts the engine supports. To undo is to cut
        back to just after a token whose logits the latest step gave.
        """

    def drop(self, sequence: int) -> None:
        """Delete a sequence, if it exists, and free the pages that only it holds."""

    def reserve(self, sequence: int, length: int) -> None:
        """Lengthen a sequence to `length` tokens, with KV that is yet to be read from disk.

        Only the native engine is asked. A sequence that has a state must be new.
        """

    def release_memory(self) -> None:
        """Give Linux back the memory that no sequence uses."""

    def focus(self, sequences: Collection[int]) -> None:
        """Declare which sequences the coming steps are for.

        The llama.cpp engine then moves the KV of the others out of its pool, and keeps it for
        later.
        """

    def audit(self) -> None:
        """Raise AssertionError if the engine's records of its sequences and KV are inconsistent."""

    def step(
        self,
        spans: Sequence[Span],
        interrupt_address: int | None = None,
        spare_core_s: float = 0.0,
        resting: int = 0,
    ) -> "Logits | None":
        """Run one forward pass that appends each span to its sequence, and return the logits.

        Each span gets its `logit_rows` rows, in the spans' order. They are valid until the next
        step.

        If the 64-bit word at `interrupt_address` stops being `resting`, the engine may give up and
        return None, with every sequence as it was. With `info.whole_inputs` it also does so after a
        second, and no work is lost, since a later step of the same inputs goes on from there. For
        the first `spare_core_s` seconds, another process will need a core.
        """
