"""A GGUF is offered to the packer as the checkpoint that it was converted from."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from laneway_engine.checkpoint.gguf import tokenizer
from laneway_engine.checkpoint.gguf.config import read_config
from laneway_engine.checkpoint.gguf.container import GgufFile, TensorInfo
from laneway_engine.checkpoint.gguf.hyperparameters import read_architecture
from laneway_engine.checkpoint.gguf.ollama_gemma3 import mend_ollama_gemma3
from laneway_engine.checkpoint.gguf.tensor_map import StoredTensor, map_tensors
from laneway_engine.checkpoint.gguf.tensor_types import BLOCK_SIZES
from laneway_engine.contract import LoadError
from laneway_engine.models import graph_for

if TYPE_CHECKING:  # a warm start has no use for NumPy
    import numpy as np
    from numpy.typing import NDArray


class GgufCheckpoint:
    """This `Checkpoint` undoes what llama.cpp's converter did to a model's names, rows and norms.

    The constructor reads no weights. It raises Unsupported if the native engine lacks something
    that the file needs, and LoadError if the file is damaged or holds no model.
    """

    def __init__(self, gguf: GgufFile) -> None:
        architecture = read_architecture(gguf.metadata)
        self._gguf = gguf = mend_ollama_gemma3(gguf) if architecture == "gemma3" else gguf
        self.files: Sequence[Path] = gguf.paths
        self.config = read_config(gguf, architecture)
        graph = graph_for(self.config, source="the model that the GGUF describes")
        self._stored = map_tensors(gguf, architecture, graph)
        tokenizer.check_tokenizer(gguf.metadata)
        tokens = gguf.metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list) and len(tokens) > graph.vocabulary:
            raise LoadError(
                f"the GGUF has {len(tokens):,} tokens, but embeddings for {graph.vocabulary:,}"
            )

    def type_to_keep(self, name: str, shape: tuple[int, ...]) -> str:
        """Return GGUF's name for the type in which a matrix is stored."""
        tensor = self._find(name, shape).tensor
        return tensor.type if tensor else "F32"

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: slice = slice(None),
        expert: int | None = None,
    ) -> "NDArray[np.float32]":
        """Return a tensor of floats, or the given `rows` of it, in float32.

        Raise LoadError if a value read is not finite, or if the file has changed.
        """
        import ml_dtypes
        import numpy as np

        stored = self._find(name, shape)
        shape = shape if expert is None else shape[1:]
        if stored.tensor is None:
            return np.zeros(shape, np.float32)[rows]
        dtype = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}[
            stored.tensor.type
        ]
        data = self._read_rows(stored, stored.tensor, rows, expert).view(dtype)
        values: NDArray[np.float32] = data.astype(np.float32, copy=False).reshape(-1, *shape[1:])
        if not np.isfinite(values).all():
            raise LoadError(f"{stored.name} holds NaN or infinity; {stored.tensor.path} is damaged")
        if stored.name.endswith(".ssm_a"):  # the converter stores minus its exponential
            values = np.log(np.maximum(-values, np.finfo(np.float32).tiny))
        return values - np.float32(stored.added) if stored.added else values

    def read_blocks(
        self, name: str, shape: tuple[int, ...], rows: slice, expert: int | None = None
    ) -> "NDArray[np.uint8]":
        """Return `rows` of a quantised matrix as stored, or raise LoadError if the file changed."""
        stored = self._find(name, shape)
        assert stored.tensor, "only a bias may be absent"
        return self._read_rows(stored, stored.tensor, rows, expert)

    def text_files(self) -> Mapping[str, bytes]:
        """Return the tokenizer's and template's files, built from the metadata."""
        return tokenizer.text_files(self._gguf.metadata)

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Return how a tensor is stored, or raise LoadError if the model has no such tensor."""
        if name not in self._stored or self._stored[name].shape != shape:
            raise LoadError(f"{self.files[0]} has no tensor {name} of the shape {list(shape)}")
        return self._stored[name]

    def _read_rows(
        self, stored: StoredTensor, tensor: TensorInfo, rows: slice, expert: int | None
    ) -> "NDArray[np.uint8]":
        """Return the bytes of `rows`, in transformers' order. A vector has a row for each value."""
        import numpy as np

        block, shape = BLOCK_SIZES[tensor.type], stored.shape[expert is not None :]
        row_bytes = prod(shape[1:]) // block.weights * block.bytes
        places = np.arange(*rows.indices(shape[0]))
        if (size := stored.interleaved_rows) > 1:
            half, within = np.divmod(places % size, size // 2)
            places = places // size * size + 2 * within + half
        first, stop = (int(places.min()), int(places.max()) + 1) if len(places) else (0, 0)
        start = (expert or 0) * tensor.size // stored.shape[0] + (
            stored.first_row + first
        ) * row_bytes
        data = np.frombuffer(self._gguf.read(tensor, start, (stop - first) * row_bytes), np.uint8)
        return data.reshape(-1, row_bytes)[places - first]
