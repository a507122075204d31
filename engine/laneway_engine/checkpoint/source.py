"""A checkpoint gives the packer a config, named tensors and text files, whatever its format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray


class Checkpoint(Protocol):
    """This is the interface through which the packer reads a model, as transformers has it.

    Names, the order of rows and the config are those of a safetensors checkpoint, so an
    architecture is written once for every format. Several threads may read at once.
    """

    config: dict[str, Any]  # as in config.json

    @property
    def files(self) -> Sequence[Path]:
        """Return the files that hold the tensors. A change to one needs new packed weights."""

    def type_to_keep(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Return the type in which a matrix is stored, or None if `--weights` chooses its type.

        Raise LoadError if the matrix is missing or is not of `shape`.
        """

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        expert: int | None = None,
    ) -> "NDArray[np.float32]":
        """Return a tensor of one of the `FLOAT_TYPES`, or the given `rows` of it, in float32.

        The tensors of a layer's experts count as one, such as `mlp.experts.up_proj.weight`, whose
        shape starts with their number. `expert` says which to read.

        Raise LoadError if it is missing or not of `shape`, or if a value read is not finite.
        """

    def read_blocks(
        self, name: str, shape: tuple[int, ...], rows: slice, expert: int | None = None
    ) -> "NDArray[np.uint8]":
        """Return `rows` of a matrix of one of the `QUANTISED_TYPES`, each as its stored bytes."""

    def text_files(self) -> Mapping[str, bytes]:
        """Return the tokenizer's and template's files, by name, if they must be packed too.

        That is so for a format that has no such files of its own. This may take seconds.
        """
