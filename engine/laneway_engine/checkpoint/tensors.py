"""A safetensors checkpoint's tensors are read a few rows at a time."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from laneway_engine.checkpoint.folder import read_index, refuse_lfs_pointer, shard_names
from laneway_engine.contract import LoadError


def _open_shard(path: Path) -> Any:
    """Map one safetensors file, or raise a LoadError that says what is wrong with it."""
    if not path.is_file():
        raise LoadError(f"{path} is missing; Laneway reads safetensors checkpoints")
    refuse_lfs_pointer(path)
    try:
        return safe_open(path, "np", backend="mmap")
    except SafetensorError as error:
        raise LoadError(f"{path} is damaged or cut short ({error}); download it again") from None


class Tensors:
    """This reads a checkpoint's tensors by name, from whichever safetensors file holds each.

    The packer uses it. The constructor raises LoadError if a file is missing or damaged.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        shards = {name: _open_shard(folder / name) for name in shard_names(folder)}
        index = read_index(folder)
        self._shard_of = {
            tensor: shard
            for name, shard in shards.items()
            for tensor in shard.keys()  # noqa: SIM118  (it is no mapping)
            if not index or index.get(tensor) == name
        }

    def read(
        self, name: str, shape: tuple[int, ...], rows: slice = slice(None)
    ) -> NDArray[np.float32]:
        """Return a tensor, or the given `rows` of it, in float32.

        Raise LoadError if it is missing, is not of `shape`, is not F32, F16 or BF16, or if a value
        read is not finite.
        """
        if name not in self._shard_of:
            raise LoadError(f"the checkpoint in {self._folder} has no tensor {name}")
        tensor = self._shard_of[name].get_slice(name)
        if tuple(tensor.get_shape()) != shape:
            raise LoadError(
                f"{name} has the shape {tensor.get_shape()}, but config.json implies {list(shape)}"
            )
        if tensor.get_dtype() not in ("F32", "F16", "BF16"):
            raise LoadError(
                f"{name} has the type {tensor.get_dtype()}; F32, F16 and BF16 are supported"
            )
        values: NDArray[np.float32] = tensor[rows].astype(np.float32)
        if not np.isfinite(values).all():
            raise LoadError(f"{name} holds NaN or infinity; the checkpoint is damaged")
        return values
