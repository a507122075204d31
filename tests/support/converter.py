"""Turns a checkpoint's folder into GGUF's metadata and tensors, as llama.cpp's converter does.

It shares no code with Laneway's reading of a GGUF, and takes its names from the `gguf` package.
"""

import json
import math

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # where model_type differs


def convert(folder):
    """Return the architecture, its metadata keys without their prefix, and the float32 tensors."""
    c = json.loads((folder / "config.json").read_text())
    c = c.get("text_config", c)
    architecture = ARCHITECTURES.get(c["model_type"], c["model_type"])
    dim = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    keys = {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
    }
    rope = c.get("rope_parameters") or {"rope_theta": c["rope_theta"]}
    if architecture == "gemma3":
        keys["attention.sliding_window"] = c["sliding_window"]
        keys["attention.sliding_window_pattern"] = ["sliding" in t for t in c["layer_types"]]
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if architecture == "phi3":
        keys["attention.sliding_window"] = c.get("sliding_window") or 0
    rope_keys, tensors = convert_rope(rope, dim, c["max_position_embeddings"])
    return architecture, keys | rope_keys, tensors | convert_tensors(folder, c, architecture, dim)


def convert_rope(rope, dim, context):
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    dim = int(dim * rope.get("partial_rotary_factor", 1))
    keys, tensors = {"rope.dimension_count": dim, "rope.freq_base": float(rope["rope_theta"])}, {}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(context) / math.log(original))
        tensors = {f"rope_factors_{n}.weight": rope[f"{n}_factor"] for n in ("long", "short")}
    if kind == "llama3":
        turns = original / math.tau / rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors = {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}
    return keys, {name: np.array(values, np.float32) for name, values in tensors.items()}


def convert_tensors(folder, c, architecture, dim):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], c["num_hidden_layers"])
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if "vision" in name or "multi_modal" in name:
            continue
        values = values.astype(np.float32)
        if architecture in ("llama", "smollm3") and (".q_proj." in name or ".k_proj." in name):
            values = values[np.arange(len(values)).reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()]
        if architecture == "gemma3" and "norm" in name:
            values = values + 1
        tensors[names.get_name(name.removeprefix("language_model."), [".weight", ".bias"])] = values
    return tensors
