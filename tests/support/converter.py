"""Turns a checkpoint's folder into GGUF's metadata and tensors, as llama.cpp's converter does.

It shares no code with Laneway's reading of a GGUF, and takes its names from the `gguf` package.
"""

import json
import math
import re

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURES = {  # where model_type differs, besides any "_text" at its end
    "mistral": "llama",
    "gemma4_unified": "gemma4",
    "gpt_oss": "gpt-oss",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
KEYS = {  # that are written if the config has the field
    "intermediate_size": "feed_forward_length",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
RENAMED = {  # before the names are looked up
    r"^(model\.)?language_model\.": r"\1",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
    r"(\.experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
}


def convert(folder):
    """Return the architecture, its metadata keys without their prefix, and the float32 tensors."""
    c = json.loads((folder / "config.json").read_text())
    c = c.get("text_config", c)
    weights = convert_tensors(folder, c, *architecture_and_head_dim(c))
    architecture, keys, tensors = convert_config(c, {n: t.shape for n, t in weights.items()})
    return architecture, keys, tensors | weights


def architecture_and_head_dim(c):
    kind = c["model_type"].removesuffix("_text")
    dim = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    return ARCHITECTURES.get(kind, kind), dim


def convert_config(c, shapes):
    """Return the architecture, the keys and any tensors of rope, given the weights' shapes."""
    architecture, dim = architecture_and_head_dim(c)
    keys = {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": c.get("rms_norm_eps") or c["norm_eps"],
    } | {key: c[field] for field, key in KEYS.items() if c.get(field) is not None}
    rope = {"rope_theta": c.get("rope_theta", 1e4)} | (c.get("rope_parameters") or {})
    if architecture == "gemma4":
        keys |= {f"attention.{n}_length_swa": dim for n in ("key", "value")}
        keys["rope.dimension_count_swa"] = dim
        keys.setdefault("embedding_length_per_layer_input", 0)
        layers = [c["per_layer_config"].get(str(n), {}) for n in range(keys["block_count"])]
        dim = layers[-1]["head_dim"]
        keys |= {f"attention.{n}_length": dim for n in ("key", "value")}
        keys["attention.head_count_kv"] = [(c | own)["num_key_value_heads"] for own in layers]
    if architecture in ("gemma4", "lfm2"):
        widths = [shapes[f"blk.{n}.ffn_gate.weight"][0] for n in range(keys["block_count"])]
        keys["feed_forward_length"] = widths if len({*widths}) > 1 else widths[0]
    if architecture == "lfm2":
        heads = c["num_key_value_heads"]
        keys["attention.head_count_kv"] = [heads * (t != "conv") for t in c["layer_types"]]
    if architecture == "gpt-oss":
        keys["attention.sliding_window"] = c["sliding_window"]
        keys["expert_feed_forward_length"] = c["intermediate_size"]
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = ["linear" in t for t in c["layer_types"]]
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture in ("gemma3", "gemma4"):
        keys["attention.sliding_window"] = c["sliding_window"]
        keys["attention.sliding_window_pattern"] = ["sliding" in t for t in c["layer_types"]]
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if architecture == "phi3":
        keys["attention.sliding_window"] = c.get("sliding_window") or 0
    rope_keys, tensors = convert_rope(rope, dim, c["max_position_embeddings"])
    return architecture, keys | rope_keys, tensors


def convert_rope(rope, dim, context):
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    share = rope.get("partial_rotary_factor", 1)
    dim = dim if kind == "proportional" else int(dim * share)
    keys, tensors = {"rope.dimension_count": dim, "rope.freq_base": float(rope["rope_theta"])}, {}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(context) / math.log(original))
        tensors = {f"rope_factors_{n}.weight": rope[f"{n}_factor"] for n in ("long", "short")}
    if kind == "proportional":
        tensors = {"rope_freqs.weight": np.where(np.arange(0, dim, 2) < dim * share, 1, 1e30)}
    if kind == "llama3":
        turns = original / math.tau / rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors = {"rope_freqs.weight": 1 / (kept + (1 - kept) / rope["factor"])}
    return keys, {name: np.array(values, np.float32) for name, values in tensors.items()}


def convert_tensors(folder, c, architecture, dim):
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, c["num_hidden_layers"]), {}
    for name, values in stack_experts(read_text_model(folder), architecture):
        if architecture in ("llama", "smollm3", "granite", "granitemoe") and re.search(
            r"\.[qk]_proj", name
        ):
            values = values[np.arange(len(values)).reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()]
        if architecture in ("gemma3", "qwen35", "qwen35moe") and "norm" in name:
            values = values + ("linear_attn" not in name)
        if "linear_attn" in name:
            values = tile_value_heads(name, -np.exp(values) if "A_log" in name else values, c)
        if re.search(r"conv(1d)?\.weight|shared_expert_gate", name):
            values = values.squeeze()
        tensors[names.get_name(name, [".weight", ".bias", ".scale"])] = np.ascontiguousarray(values)
    return tensors


def read_text_model(folder):
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if not re.search("vision|visual|multi_modal", name):
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = values.astype(np.float32)
    return tensors


def stack_experts(tensors, architecture):
    """Yield each tensor, but the experts' as one for their gates, one for ups and one for downs."""
    for name, values in tensors.items():
        if architecture == "gpt-oss" and re.search(r"experts.*weight", name):
            values = values.swapaxes(1, 2)
        if ".experts.0." in name:
            others = (name.replace(".experts.0.", f".experts.{n}.") for n in range(len(tensors)))
            stacked = np.stack([tensors[other] for other in others if other in tensors])
            yield name.replace(".experts.0.", ".experts."), stacked
        elif architecture == "gpt-oss" and "gate_up" in name:
            yield name.replace("gate_up", "gate"), values[:, ::2]
            yield name.replace("gate_up", "up"), values[:, 1::2]
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(values, 2, 1), strict=True):
                yield (
                    name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj"),
                    half,
                )
        elif not re.search(r"\.experts\.\d", name):
            yield name, values


def tile_value_heads(name, values, c):
    """Reorder a tensor so that value heads take their key heads in turn."""
    keys, heads = c["linear_num_key_heads"], c["linear_num_value_heads"]
    size = c["linear_value_head_dim"] if re.search("qkv|_z|conv|out_proj", name) else 1
    order = np.arange(heads * size).reshape(keys, -1, size).swapaxes(0, 1).ravel()
    if "out_proj" in name:
        return values[:, order]
    if ".norm." in name:
        return values
    before = len(values) - len(order)  # the queries and keys
    return values[[*range(before), *(before + order)]]
