"""Each tensor that a graph uses is found in a GGUF, by GGUF's name and order of rows."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from laneway_engine.checkpoint.gguf.config import ROPE_TENSORS
from laneway_engine.checkpoint.gguf.container import GgufFile, TensorInfo
from laneway_engine.checkpoint.gguf.header import quoted
from laneway_engine.checkpoint.gguf.tensor_names import gguf_name
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.kernels.types import FLOAT_TYPES, QUANTISED_TYPES
from laneway_engine.models.graph import Graph

# A file may stack the tensors that match one of these patterns, under the other name.
_FUSIONS = {
    re.compile(r"\.attn_[qkv]\."): ".attn_qkv.",
    re.compile(r"\.ffn_(gate|up)_exps\."): ".ffn_gate_up_exps.",
}
_KV_PROJECTION = re.compile(r"\.attn_(k|v|k_norm)\.weight$")
# llama.cpp's rope turns neighbouring dimensions in these, and so its converter interleaves the two
# halves of each query and key head.
_INTERLEAVING_ARCHITECTURES = ("llama", "smollm3", "granite", "granitemoe")


class StoredTensor(NamedTuple):
    """This says how one of transformers' tensors lies in a GGUF."""

    name: str  # GGUF's
    tensor: TensorInfo | None  # None for a bias that the file leaves out, which is all zeros
    shape: tuple[int, ...]
    first_row: int  # in `tensor`, which may stack several, and then within each expert
    interleaved_rows: int  # the size of a head whose halves are interleaved, or else 1
    added: float  # what the converter added to every value


class _Wanted(NamedTuple):
    """This describes one tensor that a graph uses, by transformers' name."""

    name: str
    shape: tuple[int, ...]
    rows_before: int  # in the graph's matrix, which may stack several
    stacked_shape: tuple[int, ...]
    offset: float = 0.0  # what the graph adds to a norm's weight


def map_tensors(gguf: GgufFile, architecture: str, graph: Graph) -> dict[str, StoredTensor]:
    """Return where a GGUF holds each tensor of `graph`, by transformers' name.

    Raise Unsupported if the file has a tensor that the graph does not use, or one of a type that
    the packer cannot read. Raise LoadError if a tensor is missing or has the wrong shape.
    """
    head_dim = graph.kv_layers[0].dim if architecture in _INTERLEAVING_ARCHITECTURES else 1
    stored: dict[str, StoredTensor] = {}
    shapes: dict[str, tuple[int, ...]] = {}  # by GGUF's name
    for wanted in _wanted_tensors(graph):
        name, shape, first_row = gguf_name(wanted.name, architecture), wanted.shape, 0
        if wanted.name.startswith("dense.") and wanted.name in gguf.tensors:
            name = wanted.name
        interleaved = head_dim if ".attn_q." in name or ".attn_k." in name else 1
        for separate, together in _FUSIONS.items():
            if (fused := separate.sub(together, name)) != name and fused in gguf.tensors:
                name, shape, first_row = fused, wanted.stacked_shape, wanted.rows_before
        shapes[name] = shape
        stored[wanted.name] = StoredTensor(
            name, gguf.tensors.get(name), wanted.shape, first_row, interleaved, wanted.offset
        )
    for name in gguf.tensors:
        if name not in shapes and not _is_spare(name, architecture, shapes):
            raise Unsupported(
                f"the tensor {quoted(name)} is not supported in a {architecture} model"
            )
    vectors = {stored[vector.name].name for vector in graph.vectors}
    for name, shape in shapes.items():
        _check_tensor(gguf, name, shape, name.endswith(".weight") and name not in vectors)
    return stored


def _wanted_tensors(graph: Graph) -> Iterator[_Wanted]:
    """Yield every tensor that a graph uses."""
    for vector in graph.vectors:
        yield _Wanted(vector.name, vector.shape, 0, vector.shape, vector.offset)
    for matrix in graph.matrices:
        before, shape_of = 0, matrix.shape_of
        for module, rows in matrix.parts:
            stacked = shape_of(matrix.rows, matrix.columns)
            yield _Wanted(f"{module}.weight", shape_of(rows, matrix.columns), before, stacked)
            if matrix.bias:
                yield _Wanted(f"{module}.bias", shape_of(rows), before, stacked[:-1])
            before += rows


def _is_spare(name: str, architecture: str, used: Container[str]) -> bool:
    """Return whether a tensor that the graph does not use changes nothing in llama.cpp either.

    Qwen3.5 may end in draft layers, and Gemma 4 may have projections for the KV that it reuses.
    """
    if architecture.startswith("qwen35") and name.startswith("blk."):
        return f"blk.{name.split('.')[1]}.attn_norm.weight" not in used
    if architecture == "gemma4" and _KV_PROJECTION.search(name):
        return _KV_PROJECTION.sub(".attn_k_norm.weight", name) not in used
    # An embedding model may keep a head that it has no use for. A chat model's graph has its own.
    return name in (*ROPE_TENSORS, "output.weight", "cls.weight", "cls.bias")


def _check_tensor(gguf: GgufFile, name: str, shape: tuple[int, ...], is_matrix: bool) -> None:
    """Raise an error, as `map_tensors` says, unless a tensor is usable or is an absent bias."""
    if (tensor := gguf.tensors.get(name)) is None:
        if name.endswith(".bias") and ".ssm_" not in name:
            return
        raise LoadError(f"{gguf.paths[0]} has no tensor {name}")
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise LoadError(
            f"{name} has the shape {list(tensor.shape)}, "
            f"but the GGUF's metadata implies {list(shape)}"
        )
    if tensor.type not in FLOAT_TYPES and not (is_matrix and tensor.type in QUANTISED_TYPES):
        raise Unsupported(f"the type {tensor.type} of the tensor {name} is not supported")
