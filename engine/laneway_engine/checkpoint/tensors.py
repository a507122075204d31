"""A safetensors checkpoint's tensors are read a few rows at a time."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from laneway_engine.checkpoint.folder import read_index, read_json, refuse_lfs_pointer, shard_names
from laneway_engine.checkpoint.sentence_transformers import module_files, read_pooling
from laneway_engine.checkpoint.stored_experts import StoredRows, find_expert
from laneway_engine.contract import LoadError
from laneway_engine.kernels.types import FLOAT_TYPES
from laneway_engine.models import quantisation_of
from laneway_engine.models.decoder import POOLING_KEY

if TYPE_CHECKING:  # a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray

# A multimodal checkpoint has this in the names of its text model's tensors.
_WRAPPER = re.compile(r"^(model\.)?language_model\.")
_ENCODER = re.compile(r"^(bert|roberta|nomic_bert)\.")  # if it was saved with a head
_BARE_DECODER = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")  # if it was saved without one


def _usual_name(stored: str) -> str:
    """Return the name by which an architecture knows a tensor."""
    name = _BARE_DECODER.sub("model.", _ENCODER.sub("", _WRAPPER.sub(r"\1", stored)))
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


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

    The constructor reads only the configs and the index, and raises LoadError if one is invalid.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config = read_json(folder / "config.json")
        if pooling := read_pooling(folder, self.config):
            self.config[POOLING_KEY] = msgspec.to_builtins(pooling)
        self._dense_files = module_files(folder).dense_weights
        self.files = [folder / name for name in (*shard_names(folder), *self._dense_files)]

    @cached_property
    def _shard_of(self) -> dict[str, tuple[Any, str]]:
        """Return each tensor's open file and its name there, by its name in a text model.

        Raise LoadError if a file is unusable.
        """
        shards = {name: _open_shard(self._folder / name) for name in shard_names(self._folder)}
        index = read_index(self._folder)
        dense = {
            tensor.replace("linear", f"dense.{number}", 1): (shard, tensor)
            for number, shard in enumerate(_open_shard(self._folder / f) for f in self._dense_files)
            for tensor in shard.keys()  # noqa: SIM118
        }
        return dense | {
            _usual_name(tensor): (shard, tensor)
            for name, shard in shards.items()
            for tensor in shard.keys()  # noqa: SIM118  (it is no mapping)
            if not index or index.get(tensor) == name
        }

    def type_to_keep(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Return MXFP4 for experts of that type. `--weights` chooses every other matrix's type."""
        return quantisation_of(self.config) if ".experts." in name else None

    def text_files(self) -> Mapping[str, bytes]:
        """Return no files, since the folder has its own."""
        return {}

    def read_blocks(
        self, name: str, shape: tuple[int, ...], rows: slice, expert: int | None = None
    ) -> "NDArray[np.uint8]":
        """Return `rows` of an expert's MXFP4 matrix, in a GGUF's order of bytes.

        Here a byte has two neighbouring codes, and there it has two that are half a block apart.
        """
        import numpy as np

        at = self._find(name, shape, expert)
        blocks = (*at.shape[:-1], at.shape[-1] // 32)
        pairs = self._read_rows(f"{at.name}_blocks", (*blocks, 16), at, rows, ("U8",))
        scales = self._read_rows(f"{at.name}_scales", blocks, at, rows, ("U8",))
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*scales.shape, 32)
        packed = np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
        return packed.reshape(len(packed), -1)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        expert: int | None = None,
    ) -> "NDArray[np.float32]":
        """Return a tensor, or the given `rows` of it, in float32.

        Raise LoadError if it is missing, is not of `shape`, is not F32, F16 or BF16, or if a value
        read is not finite.
        """
        import numpy as np

        at = self._find(name, shape, expert)
        if at.transposed and len(at.shape) == 3:
            experts, total, columns = at.shape
            at = at._replace(shape=(experts, columns, total), leading=(*at.leading, slice(None)))
        values = self._read_rows(at.name, at.shape, at, rows, FLOAT_TYPES).astype(np.float32)
        if not np.isfinite(values).all():
            raise LoadError(f"{at.name} holds NaN or infinity; the checkpoint is damaged")
        return values

    def _find(self, name: str, shape: tuple[int, ...], expert: int | None) -> StoredRows:
        """Return where a tensor, or one expert's part of it, should be stored."""
        if expert is None:
            return StoredRows(name, shape, (), range(shape[0]))
        is_gpt_oss = self.config["model_type"] == "gpt_oss"
        return find_expert(name, shape, expert, self._shard_of, is_gpt_oss=is_gpt_oss)

    def _read_rows(
        self, name: str, shape: tuple[int, ...], at: StoredRows, rows: slice, types: Sequence[str]
    ) -> "NDArray[Any]":
        """Return `rows` of those that `at` picks from a stored tensor, once it is checked."""
        if name not in self._shard_of:
            raise LoadError(f"the checkpoint in {self._folder} has no tensor {name}")
        shard, stored_name = self._shard_of[name]
        tensor = shard.get_slice(stored_name)
        if tuple(tensor.get_shape()) != shape:
            raise LoadError(
                f"{name} has the shape {tensor.get_shape()}, but config.json implies {list(shape)}"
            )
        if tensor.get_dtype() not in types:
            *others, last = types
            supported = f"{', '.join(others)} and {last} are" if others else f"only {last} is"
            raise LoadError(f"{name} has the type {tensor.get_dtype()}; {supported} supported")
        places = at.rows[rows]
        values: NDArray[Any] = tensor[(*at.leading, slice(places[0], places[-1] + 1))]
        return (values.T if len(at.leading) > 1 else values)[:: places.step]
