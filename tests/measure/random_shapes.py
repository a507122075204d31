"""Writes random weights at a real model's shapes: python -m tests.measure.random_shapes NAME FILE

The file is a GGUF at Q8_0, with SmolLM2's tokenizer. The large sparse models have only some of
their layers, so that two servers fit in memory side by side.
"""

import sys
from math import prod

import gguf
import numpy as np

from laneway_engine.checkpoint.gguf.tensor_names import gguf_name
from laneway_engine.models import graph_for
from tests.support import converter, ggufs
from tests.support.daemons import REAL_MODEL
from tests.support.hub import locate


def decoder(model_type, vocabulary, width, inner, layers, heads, **more):
    return {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    } | more


def delta_rule(layers, value_heads):
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    return {
        "layer_types": layers // 4 * [*3 * ["linear_attention"], "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "rope_parameters": rope,
    }


def sparse(count, chosen, **widths):
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "tie_word_embeddings": False,
    } | widths


QWEN3 = sparse(128, 8, moe_intermediate_size=768, norm_topk_prob=True)
QWEN3_5 = sparse(256, 8, moe_intermediate_size=512, shared_expert_intermediate_size=512)
GPT_OSS = sparse(32, 4, num_local_experts=32, sliding_window=128)
GRANITE = {"attention_multiplier": 1 / 64, "embedding_multiplier": 12.0}
GRANITE |= {"residual_multiplier": 0.22, "logits_scaling": 8.0}
LFM2 = {"conv_L_cache": 3, "block_auto_adjust_ff_dim": False}
LFM2["layer_types"] = [
    "full_attention" if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)
]
GEMMA4 = {
    "layer_types": 7 * [*4 * ["sliding_attention"], "full_attention"],
    "per_layer_config": {str(layer): {"head_dim": 512} for layer in range(4, 35, 5)},
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
CONFIGS = {
    "Qwen3.5-0.8B": decoder(
        "qwen3_5_text", 248320, 1024, 3584, 24, (8, 2, 256), **delta_rule(24, 16)
    ),
    "Qwen3.5-35B-A3B": decoder(
        "qwen3_5_moe_text", 248320, 2048, 512, 4, (16, 2, 256), **delta_rule(4, 32), **QWEN3_5
    ),
    "Qwen3-30B-A3B": decoder("qwen3_moe", 151936, 2048, 6144, 6, (32, 4, 128), **QWEN3),
    "gpt-oss-20b": decoder("gpt_oss", 201088, 2880, 2880, 6, (64, 8, 64), **GPT_OSS),
    "gemma-4-E2B": decoder("gemma4_text", 262144, 1536, 6144, 35, (8, 1, 256), **GEMMA4),
    "granite-3.3-2b": decoder("granite", 49159, 2048, 8192, 40, (32, 8, 64), **GRANITE),
    "LFM2-1.2B": decoder("lfm2", 65536, 2048, 8192, 16, (32, 8, 64), **LFM2),
}


def planned_tensors(graph, architecture):
    """Yield each tensor's name in a GGUF, its shape, its type and the mean of its values."""
    for vector in graph.vectors:
        name, shape = (
            gguf_name(vector.name, architecture),
            [n for n in vector.shape if n > 1] or [1],
        )
        yield name, shape, "F32", -0.5 if name.endswith("ssm_a") else float("conv" not in name)
    for matrix in graph.matrices:
        kind = "MXFP4" if matrix.experts and architecture == "gpt-oss" else "Q8_0"
        for module, rows in matrix.parts:
            name, shape = (
                gguf_name(f"{module}.weight", architecture),
                matrix.shape_of(rows, matrix.columns),
            )
            yield name, shape[rows == 1 :], "F32" if matrix.exact or rows == 1 else kind, 0
            if matrix.bias:
                yield name.replace(".weight", ".bias"), shape[:-1], "F32", 0


def random_tensor(rng, shape, kind, mean):
    """A quantised one is drawn from a stock of blocks, which is far quicker than rounding it."""
    spread = shape[-1] ** -0.5
    if kind == "F32":
        return mean + rng.standard_normal(shape, np.float32) * np.float32(min(spread, 0.1))
    values = rng.standard_normal((2**16, 32), np.float32) * np.float32(spread)
    stock = gguf.quantize(values, gguf.GGMLQuantizationType[kind])
    return stock[rng.integers(2**16, size=prod(shape) // 32, dtype=np.uint16)].reshape(
        *shape[:-1], -1
    )


def main(name, path):
    config, rng = CONFIGS[name], np.random.default_rng(0)
    architecture, _ = converter.architecture_and_head_dim(config)
    planned = list(planned_tensors(graph_for(config), architecture))
    _, keys, ropes = converter.convert_config(config, {each[0]: each[1] for each in planned})
    writer = gguf.GGUFWriter(path, architecture)
    ggufs.add_tokenizer(writer, locate(REAL_MODEL), config["vocab_size"])
    for tensor, values in ropes.items():
        writer.add_tensor(tensor, values)
    for tensor, shape, kind, mean in planned:
        values = random_tensor(rng, shape, kind, mean)
        writer.add_tensor(tensor, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    ggufs.finish(writer, keys)


if __name__ == "__main__":
    main(*sys.argv[1:])
