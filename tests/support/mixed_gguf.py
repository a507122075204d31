"""Writes a tiny random Llama GGUF whose matrices take every type that the packer reads."""

from itertools import cycle

import gguf
import ml_dtypes
import numpy as np

from laneway_engine.kernels.types import FLOAT_TYPES, QUANTISED_TYPES
from tests.support import ggufs, tiny
from tests.support.blocks import random_blocks

TYPES = [*FLOAT_TYPES, *QUANTISED_TYPES]
WIDTH, HEADS, KV_HEADS, LAYERS, VOCABULARY = 256, 4, 2, 3, 301
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def write_mixed_llama(path):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    rows = dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], WIDTH)
    rows |= dict.fromkeys(["attn_k", "attn_v"], WIDTH // HEADS * KV_HEADS)
    matrices = {f"blk.{n}.{name}": count for n in range(LAYERS) for name, count in rows.items()}
    matrices |= dict.fromkeys(["token_embd", "output"], VOCABULARY)
    assert len(matrices) >= len(TYPES)
    for (name, count), kind in zip(matrices.items(), cycle(TYPES)):
        scale = 1 if name == "token_embd" else WIDTH**-0.5
        if kind in _FLOATS:
            stored = rng.normal(0, scale, (count, WIDTH)).astype(_FLOATS[kind]).view(np.uint8)
        else:
            stored = np.asarray(random_blocks(rng, kind, count, WIDTH, scale)).reshape(count, -1)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[kind])
    norms = [f"blk.{n}.{name}_norm" for n in range(LAYERS) for name in ("attn", "ffn")]
    ggufs.add_random_weights(writer, dict.fromkeys([*norms, "output_norm"], (WIDTH,)))
    ggufs.add_tokenizer(writer, tiny.write_text_files(path.parent), VOCABULARY)
    ggufs.finish(
        writer,
        {
            "block_count": LAYERS,
            "context_length": 40_000,
            "embedding_length": WIDTH,
            "feed_forward_length": WIDTH,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.layer_norm_rms_epsilon": 1e-5,
        },
    )
    return path
