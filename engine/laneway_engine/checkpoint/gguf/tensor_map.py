"""Each tensor that a graph uses is found in a GGUF, by GGUF's name and order of rows."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from laneway_engine.checkpoint.gguf.config import ROPE_TENSORS
from laneway_engine.checkpoint.gguf.container import GgufFile, TensorInfo
from laneway_engine.checkpoint.gguf.header import quoted
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.kernels.types import FLOAT_TYPES, QUANTISED_TYPES
from laneway_engine.models.graph import Graph

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_MODULES = {  # transformers' name, and GGUF's
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_GEMMA3_MODULES = _MODULES | {"post_attention_layernorm": "post_attention_norm"}
_SEPARATE_QKV = re.compile(r"\.attn_[qkv]\.")
# llama.cpp's rope turns neighbouring dimensions in these, and so its converter interleaves the two
# halves of each query and key head.
_INTERLEAVING_ARCHITECTURES = ("llama", "smollm3")


class StoredTensor(NamedTuple):
    """This says how one of transformers' tensors lies in a GGUF."""

    name: str  # GGUF's
    tensor: TensorInfo | None  # None for a bias that the file leaves out, which is all zeros
    shape: tuple[int, ...]
    first_row: int  # in `tensor`, which may stack queries, keys and values
    interleaved_rows: int  # the size of a head whose halves are interleaved, or else 1
    added: float  # what the converter added to every value


class _Wanted(NamedTuple):
    """This describes one tensor that a graph uses, by transformers' name."""

    name: str
    shape: tuple[int, ...]
    rows_before: int  # in the graph's matrix, which may stack several
    stacked_rows: int
    offset: float = 0.0  # what the graph adds to a norm's weight


def map_tensors(gguf: GgufFile, architecture: str, graph: Graph) -> dict[str, StoredTensor]:
    """Return where a GGUF holds each tensor of `graph`, by transformers' name.

    Raise Unsupported if the file has a tensor that the graph does not use, or one of a type that
    the packer cannot read. Raise LoadError if a tensor is missing or has the wrong shape.
    """
    modules = _GEMMA3_MODULES if architecture == "gemma3" else _MODULES
    head_dim = graph.attention_layers[0].dim if architecture in _INTERLEAVING_ARCHITECTURES else 1
    stored: dict[str, StoredTensor] = {}
    shapes: dict[str, tuple[int, ...]] = {}  # by GGUF's name
    for wanted in _wanted_tensors(graph):
        name, shape, first_row = _gguf_name(wanted.name, modules), wanted.shape, 0
        interleaved = head_dim if ".attn_q." in name or ".attn_k." in name else 1
        if (fused := _SEPARATE_QKV.sub(".attn_qkv.", name)) != name and fused in gguf.tensors:
            name, shape, first_row = fused, (wanted.stacked_rows, *shape[1:]), wanted.rows_before
        shapes[name] = shape
        stored[wanted.name] = StoredTensor(
            name, gguf.tensors.get(name), wanted.shape, first_row, interleaved, wanted.offset
        )
    for name in gguf.tensors:
        if name not in shapes and name not in ROPE_TENSORS:
            raise Unsupported(
                f"the tensor {quoted(name)} is not supported in a {architecture} model"
            )
    for name, shape in shapes.items():
        _check_tensor(gguf, name, shape)
    return stored


def _wanted_tensors(graph: Graph) -> Iterator[_Wanted]:
    """Yield every tensor that a graph uses."""
    for vector in graph.vectors:
        yield _Wanted(vector.name, (vector.width,), 0, vector.width, vector.offset)
    for matrix in graph.matrices:
        before, stacked = 0, matrix.rows
        for module, rows in matrix.parts:
            yield _Wanted(f"{module}.weight", (rows, matrix.columns), before, stacked)
            if matrix.bias:
                yield _Wanted(f"{module}.bias", (rows,), before, stacked)
            before += rows


def _gguf_name(name: str, modules: dict[str, str]) -> str:
    """Return GGUF's name for one of transformers' tensors."""
    module, _, parameter = name.rpartition(".")
    if layer := _LAYER.fullmatch(module):
        return f"blk.{layer[1]}.{modules[layer[2]]}.{parameter}"
    return f"{modules[module]}.{parameter}"


def _check_tensor(gguf: GgufFile, name: str, shape: tuple[int, ...]) -> None:
    """Raise an error, as `map_tensors` says, unless a tensor is usable or is an absent bias."""
    if (tensor := gguf.tensors.get(name)) is None:
        if name.endswith(".bias"):
            return
        raise LoadError(f"{gguf.paths[0]} has no tensor {name}")
    if tensor.shape[-len(shape) :] != shape or any(n != 1 for n in tensor.shape[: -len(shape)]):
        raise LoadError(
            f"{name} has the shape {list(tensor.shape)}, "
            f"but the GGUF's metadata implies {list(shape)}"
        )
    if tensor.type not in FLOAT_TYPES and (len(shape) == 1 or tensor.type not in QUANTISED_TYPES):
        raise Unsupported(f"the type {tensor.type} of the tensor {name} is not supported")
