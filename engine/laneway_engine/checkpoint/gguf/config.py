"""A GGUF's metadata becomes the config that transformers would have for the same model."""

import struct
from typing import Any

from laneway_engine.checkpoint.gguf.container import GgufFile
from laneway_engine.checkpoint.gguf.header import quoted
from laneway_engine.checkpoint.gguf.hyperparameters import (
    EncoderHyperparameters,
    Hyperparameters,
    read_hyperparameters,
)
from laneway_engine.checkpoint.gguf.own_fields import own_fields
from laneway_engine.checkpoint.gguf.pooling import pooling_fields
from laneway_engine.checkpoint.gguf.vocabulary import read_key
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.kernels.binding import MAX_HEAD_DIM
from laneway_engine.models.rope import yarn_scale

EMBEDDING = "token_embd.weight"
# Each of these tensors divides rope's frequencies one by one. The first is how a GGUF states
# Llama 3's scaling, and the others are LongRoPE's.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_PARTIAL_ROPES = ("phi3", "qwen35", "qwen35moe")
_LARGEST_DIVISOR = 1e18  # Gemma 4 has 1e30, for the pairs that do not turn


def read_config(gguf: GgufFile, architecture: str) -> dict[str, Any]:
    """Return the config.json of a GGUF of a native architecture.

    What a GGUF leaves unsaid, such as SmolLM3's layers without rope, is as llama.cpp assumes. Raise
    Unsupported if the native engine cannot compute the model, and LoadError if the file is invalid.
    """
    h = read_hyperparameters(gguf.metadata, architecture)
    if (table := gguf.tensors.get(EMBEDDING)) is None or len(table.shape) != 2:
        lacks = f"matrix {EMBEDDING}" if gguf.tensors else "tensors, as if it were only a tokenizer"
        raise LoadError(f"{gguf.paths[0]} has no {lacks}")
    if (value_length := h.value_length or h.width // h.heads) != h.head_dim:
        raise Unsupported(f"keys of {h.head_dim} with values of {value_length} are not supported")
    turned = h.rope_dimensions or h.head_dim
    if turned > h.head_dim or (turned < h.head_dim and architecture not in _PARTIAL_ROPES):
        raise Unsupported(f"rope on {turned} of a head's {h.head_dim} dimensions is not supported")
    biases = [name for name in gguf.tensors if name.endswith(".bias") and name.startswith("blk.")]
    config = {
        "model_type": architecture,
        "vocab_size": table.shape[0],
        "hidden_size": h.width,
        "intermediate_size": h.mlp_width,
        "num_hidden_layers": h.layers,
        "num_attention_heads": h.heads,
        "num_key_value_heads": h.kv_heads or h.heads,
        "head_dim": h.head_dim,
        "max_position_embeddings": h.context,
        "rms_norm_eps": h.epsilon,
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        # Qwen2 has biases on queries, keys and values whatever this says.
        "attention_bias": any(
            (".attn_output." if architecture == "qwen2" else ".attn_") in name for name in biases
        ),
        "mlp_bias": any(".ffn_" in name for name in biases),
        "rope_theta": h.rope_base,
        "rope_scaling": _rope_scaling(gguf, h, turned // 2),
    }
    config |= pooling_fields(gguf, architecture)
    if isinstance(h, EncoderHyperparameters):
        texts = read_key(gguf.metadata, "tokenizer.ggml.token_type_count", int)
        config |= {"type_vocab_size": texts or 1}
    return config | own_fields(h, config, gguf.tensors)


def _rope_scaling(gguf: GgufFile, h: Hyperparameters, pairs: int) -> dict[str, Any]:
    """Return the config's `rope_scaling`, for a rope that turns `pairs` pairs of dimensions."""
    if h.scaling not in ("none", "linear", "yarn", "longrope"):
        raise Unsupported(f"rope scaling {quoted(h.scaling)} is not supported")
    if 2 * pairs > MAX_HEAD_DIM:
        raise Unsupported(f"a head size of {h.head_dim} is more than {MAX_HEAD_DIM}")
    stated = h.old_factor if h.factor is None else h.factor
    factor = 1.0 if h.scaling == "none" else stated or 1.0
    always, short, long = (_read_divisors(gguf, name, pairs) for name in ROPE_TENSORS)
    original = h.original_context or None
    if h.scaling == "yarn":
        if always or short or long:
            raise Unsupported("YaRN together with a tensor of rope factors is not supported")
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": yarn_scale(factor) * h.attention_factor,
        }
    if h.scaling == "longrope" and not (short and long):
        raise Unsupported("LongRoPE without its short and long factors is not supported")
    if not (always or short or long) and h.attention_factor == 1:
        return {"rope_type": "linear", "factor": factor}
    # LongRoPE can state any divisors and any scale, so it stands for all the other cases.
    return {
        "rope_type": "longrope",
        "short_factor": [factor * divisor for divisor in always or short or [1.0] * pairs],
        "long_factor": [factor * divisor for divisor in always or long or [1.0] * pairs],
        "original_max_position_embeddings": original,
        "attention_factor": h.attention_factor,
    }


def _read_divisors(gguf: GgufFile, name: str, pairs: int) -> tuple[float, ...]:
    """Return the values of one of the `ROPE_TENSORS`, or () if it is absent.

    Ollama writes an empty tensor for a Phi-3 without scaling.
    """
    tensor = gguf.tensors.get(name)
    if tensor is None or tensor.shape == (0,):
        return ()
    if (tensor.type, tensor.shape) != ("F32", (pairs,)):
        raise LoadError(
            f"{name} is {tensor.type} of the shape {list(tensor.shape)}, "
            f"but the GGUF's metadata implies F32 of [{pairs}]"
        )
    divisors = struct.unpack(f"<{pairs}f", gguf.read(tensor, 0, tensor.size))
    return tuple(min(divisor, _LARGEST_DIVISOR) for divisor in divisors)
