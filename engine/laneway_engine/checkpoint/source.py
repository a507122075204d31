"""A checkpoint gives the packer a config, named tensors and text files, whatever its format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:  # a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

FLOAT_TYPES = ("F32", "F16", "BF16")


class BlockSize(NamedTuple):
    """A quantised type stores this many consecutive weights of a row in this many bytes."""

    weights: int
    bytes: int


# The quantised types that the packer reads, by GGUF's names for them.
QUANTISED_TYPES = {
    "Q8_0": BlockSize(32, 34),
    "Q4_0": BlockSize(32, 18),
    "Q4_1": BlockSize(32, 20),
    "Q5_0": BlockSize(32, 22),
    "Q5_1": BlockSize(32, 24),
    "Q2_K": BlockSize(256, 84),
    "Q3_K": BlockSize(256, 110),
    "Q4_K": BlockSize(256, 144),
    "Q5_K": BlockSize(256, 176),
    "Q6_K": BlockSize(256, 210),
    "IQ4_NL": BlockSize(32, 18),
    "IQ4_XS": BlockSize(256, 136),
    "MXFP4": BlockSize(32, 17),
}


class Checkpoint(Protocol):
    """This is the interface through which the packer reads a model, as transformers has it.

    Names, the order of rows and the config are those of a safetensors checkpoint, so an
    architecture is written once for every format. Several threads may read at once.
    """

    config: dict[str, Any]  # as in config.json
    files: Sequence[Path]  # a change to any of these must change the packed weights

    def type_to_keep(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Return the type in which a matrix is stored, or None if `--weights` chooses its type.

        Raise LoadError if the matrix is missing or is not of `shape`.
        """

    def read(
        self, name: str, shape: tuple[int, ...], rows: slice = slice(None)
    ) -> "NDArray[np.float32]":
        """Return a tensor of one of the `FLOAT_TYPES`, or the given `rows` of it, in float32.

        Raise LoadError if it is missing or not of `shape`, or if a value read is not finite.
        """

    def read_blocks(self, name: str, shape: tuple[int, ...], rows: slice) -> "NDArray[np.uint8]":
        """Return `rows` of a matrix of one of the `QUANTISED_TYPES`, each as its stored bytes."""

    def text_files(self) -> Mapping[str, bytes]:
        """Return the tokenizer's and template's files, by name, if they must be packed too.

        That is so for a format that has no such files of its own. This may take seconds.
        """
