"""A safetensors checkpoint's tensors are read a few rows at a time."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from laneway_engine.checkpoint.folder import read_index, read_json, refuse_lfs_pointer, shard_names
from laneway_engine.contract import LoadError
from laneway_engine.kernels.types import FLOAT_TYPES

if TYPE_CHECKING:  # a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray


def _open_shard(path: Path) -> Any:
    """Map one safetensors file, or raise a LoadError that says what is wrong with it."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise LoadError(f"{path} is missing; Laneway reads safetensors checkpoints")
    refuse_lfs_pointer(path)
    try:
        return safe_open(path, "np", backend="mmap")
    except SafetensorError as error:
        raise LoadError(f"{path} is damaged or cut short ({error}); download it again") from None


class SafetensorsCheckpoint:
    """This implements `Checkpoint` for a folder, with tensors in one or more safetensors files.

    The constructor reads only the config and the index, and raises LoadError if they are not valid.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config = read_json(folder / "config.json")
        self.files = [folder / name for name in shard_names(folder)]

    @cached_property
    def _shard_of(self) -> dict[str, Any]:
        """Return the open file that holds each tensor, or raise LoadError if a file is unusable."""
        shards = {name: _open_shard(self._folder / name) for name in shard_names(self._folder)}
        index = read_index(self._folder)
        return {
            tensor: shard
            for name, shard in shards.items()
            for tensor in shard.keys()  # noqa: SIM118  (it is no mapping)
            if not index or index.get(tensor) == name
        }

    def type_to_keep(self, name: str, shape: tuple[int, ...]) -> None:
        """Return None, since `--weights` chooses the type of every matrix."""

    def text_files(self) -> Mapping[str, bytes]:
        """Return no files, since the folder has its own."""
        return {}

    def read_blocks(self, name: str, shape: tuple[int, ...], rows: slice) -> NoReturn:
        """Raise LoadError, since no safetensors file has a quantised type."""
        raise LoadError(f"{name} in {self._folder} is not quantised")

    def read(
        self, name: str, shape: tuple[int, ...], rows: slice = slice(None)
    ) -> "NDArray[np.float32]":
        """Return a tensor, or the given `rows` of it, in float32.

        Raise LoadError if it is missing, is not of `shape`, is not F32, F16 or BF16, or if a value
        read is not finite.
        """
        import numpy as np

        if name not in self._shard_of:
            raise LoadError(f"the checkpoint in {self._folder} has no tensor {name}")
        tensor = self._shard_of[name].get_slice(name)
        if tuple(tensor.get_shape()) != shape:
            raise LoadError(
                f"{name} has the shape {tensor.get_shape()}, but config.json implies {list(shape)}"
            )
        if tensor.get_dtype() not in FLOAT_TYPES:
            raise LoadError(
                f"{name} has the type {tensor.get_dtype()}; F32, F16 and BF16 are supported"
            )
        values: NDArray[np.float32] = tensor[rows].astype(np.float32)
        if not np.isfinite(values).all():
            raise LoadError(f"{name} holds NaN or infinity; the checkpoint is damaged")
        return values
