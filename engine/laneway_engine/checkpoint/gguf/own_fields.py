"""Most architectures have config fields of their own, which come from a GGUF's own keys."""

from collections.abc import Container, Sequence
from typing import Any

from laneway_engine.checkpoint.gguf.hyperparameters import (
    EncoderHyperparameters,
    Gemma3Hyperparameters,
    Gemma4Hyperparameters,
    GemmaEmbeddingHyperparameters,
    GptOssHyperparameters,
    GraniteHyperparameters,
    Hyperparameters,
    Lfm2Hyperparameters,
    Phi3Hyperparameters,
    Qwen35Hyperparameters,
    SparseHyperparameters,
)
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.models.decoder import POOLING_KEY

Fields = dict[str, Any]

_GEMMA3_27B_LAYERS = 62


def own_fields(h: Hyperparameters, common: Fields, tensors: Container[str]) -> Fields:
    """Return the fields to add to the `common` ones, for a GGUF that has these `tensors`."""
    match h:
        case EncoderHyperparameters():
            return _encoder(h, common)
        case Gemma3Hyperparameters():
            # Ollama calls EmbeddingGemma "gemma3", as a causal embedder is called too.
            two_way = isinstance(h, GemmaEmbeddingHyperparameters) or "dense.0.weight" in tensors
            return _gemma3(h) | {"use_bidirectional_attention": two_way and POOLING_KEY in common}
        case Gemma4Hyperparameters():
            return _gemma4(h, common, tensors)
        case GptOssHyperparameters():
            return _gpt_oss(h)
        case GraniteHyperparameters():
            return _granite(h)
        case Lfm2Hyperparameters():
            return _lfm2(h)
        case Phi3Hyperparameters():
            return _phi3(h)
        case Qwen35Hyperparameters():
            return _qwen35(h)
        case SparseHyperparameters():
            return _qwen3_moe(h)
    return {}


def _layer_types(flags: Sequence[int], layers: int, flagged: str) -> list[str]:
    """Return each layer's type, which is `flagged` or else full attention."""
    if len(flags) != layers:
        raise LoadError(f"the GGUF's pattern of layers has {len(flags)} of its {layers} layers")
    return [flagged if flag else "full_attention" for flag in flags]


def _turned_share(h: Hyperparameters) -> float:
    """Return `partial_rotary_factor`, with room for its product with a head to round down."""
    return min(((h.rope_dimensions or h.head_dim) + 0.5) / (h.head_dim or 1), 1.0)


def _encoder(h: EncoderHyperparameters, common: Fields) -> Fields:
    """Return an encoder's fields. XLM-RoBERTa is a BERT here, as its unused positions are cut."""
    return {
        "model_type": common["model_type"].replace("-", "_"),
        "layer_norm_eps": h.epsilon,
        "rope_parameters": common["rope_scaling"] | {"rope_theta": h.rope_base},
    }


def _gemma3(h: Gemma3Hyperparameters) -> Fields:
    if h.attention_factor != 1:
        raise Unsupported("rope.scaling.attn_factor is not supported in a GGUF of Gemma 3")
    if isinstance(h.pattern, list):
        slides = h.pattern
    else:
        slides = [not h.pattern or (layer + 1) % h.pattern > 0 for layer in range(h.layers)]
    return {
        "model_type": "gemma3_text",
        "layer_types": _layer_types(
            [h.window and s for s in slides], h.layers, "sliding_attention"
        ),
        "sliding_window": h.window or h.context,
        "rope_local_base_freq": h.window_rope_base,
        # No key holds this. llama.cpp too knows the one size that differs by its depth.
        "query_pre_attn_scalar": (
            h.width // h.heads if h.layers == _GEMMA3_27B_LAYERS else h.head_dim
        ),
    }


def _gemma4(h: Gemma4Hyperparameters, common: Fields, tensors: Container[str]) -> Fields:
    types = _layer_types(h.pattern, h.layers, "sliding_attention")
    widths = h.of_each_layer("feed_forward_length", h.mlp_width)
    kv_heads = h.of_each_layer("attention.head_count_kv", h.kv_heads or h.heads)
    dim = h.window_key_length
    if {h.window_value_length, h.window_rope_dimensions or dim} != {dim} or h.pattern[-1]:
        raise Unsupported("this shape of sliding layers is not supported in a GGUF of Gemma 4")
    if "rope_freqs.weight" not in tensors or h.attention_factor != 1:
        raise Unsupported("this rope is not supported in a GGUF of Gemma 4")
    for layer in range(h.layers):
        scales = ["layer_output_scale.weight", *["ffn_down_exps.scale"] * bool(h.experts)]
        if any(f"blk.{layer}.{name}" not in tensors for name in scales):
            raise Unsupported("a layer without its scales is not supported in a GGUF of Gemma 4")
    if h.shared_kv_layers and f"blk.{h.layers - 1}.attn_qkv.weight" in tensors:
        raise Unsupported("fused projections in a layer that reuses KV are not supported")
    first_full = f"blk.{types.index('full_attention')}"
    return {
        "model_type": "gemma4_text",
        "layer_types": types,
        "sliding_window": h.window,
        "num_key_value_heads": 1,
        "per_layer_config": {
            str(layer): {"head_dim": dim if slides else h.head_dim, "num_key_value_heads": count}
            for layer, (slides, count) in enumerate(zip(h.pattern, kv_heads, strict=True))
        },
        "attention_k_eq_v": not any(
            f"{first_full}.attn_{n}.weight" in tensors for n in ("v", "qkv")
        ),
        "rope_parameters": {
            "sliding_attention": {"rope_theta": h.window_rope_base},
            "full_attention": common["rope_scaling"] | {"rope_theta": h.rope_base},
        },
        "num_kv_shared_layers": h.shared_kv_layers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": h.layer_input_width,
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": h.logit_cap or None,
        "enable_moe_block": bool(h.experts),
        "num_experts": h.experts or None,
        "top_k_experts": h.chosen or None,
        "moe_intermediate_size": h.expert_width or None,
    }


def _gpt_oss(h: GptOssHyperparameters) -> Fields:
    return {
        "model_type": "gpt_oss",
        "sliding_window": h.window,
        "intermediate_size": h.expert_width,
        "num_local_experts": h.experts,
        "num_experts_per_tok": h.chosen,
    }


def _granite(h: GraniteHyperparameters) -> Fields:
    if not h.has_rope:
        raise Unsupported("a Granite without rope is not supported")
    return {
        "model_type": "granitemoe" if h.experts else "granite",
        "embedding_multiplier": h.embedding_scale or 1.0,
        "attention_multiplier": h.score_scale or (h.head_dim or 1) ** -0.5,
        "residual_multiplier": h.residual_scale or 1.0,
        "logits_scaling": h.logit_scale,
        "num_local_experts": h.experts,
        "num_experts_per_tok": h.chosen,
    }


def _lfm2(h: Lfm2Hyperparameters) -> Fields:
    kv_heads = h.of_each_layer("attention.head_count_kv", h.kv_heads or h.heads)
    if len({*kv_heads} - {0}) > 1:
        raise Unsupported("layers that differ in lfm2.attention.head_count_kv are not supported")
    return {
        "layer_types": _layer_types([not count for count in kv_heads], h.layers, "conv"),
        "norm_eps": h.epsilon,
        "conv_L_cache": h.taps,
        "block_auto_adjust_ff_dim": False,
    }


def _phi3(h: Phi3Hyperparameters) -> Fields:
    if h.scaling == "yarn":
        raise Unsupported("YaRN is not supported in a GGUF of Phi-3")
    return {
        "original_max_position_embeddings": h.original_context or h.context,
        "partial_rotary_factor": _turned_share(h),
    }


def _qwen35(h: Qwen35Hyperparameters) -> Fields:
    layers = h.layers - h.draft_layers
    recurrent = h.recurrent or [(layer + 1) % h.interval for layer in range(h.layers)]
    return {
        "model_type": "qwen3_5_moe_text" if h.experts else "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": _layer_types(recurrent, h.layers, "linear_attention")[:layers],
        "partial_rotary_factor": _turned_share(h),
        "linear_conv_kernel_dim": h.taps,
        "linear_key_head_dim": h.state_size,
        "linear_value_head_dim": h.value_width // h.value_heads,
        "linear_num_key_heads": h.key_heads,
        "linear_num_value_heads": h.value_heads,
        "value_heads_are_tiled": True,
        "num_experts": h.experts,
        "num_experts_per_tok": h.chosen,
        "moe_intermediate_size": h.expert_width,
        "shared_expert_intermediate_size": h.shared_width or h.mlp_width,
        "intermediate_size": h.mlp_width or h.expert_width,
    }


def _qwen3_moe(h: SparseHyperparameters) -> Fields:
    return {
        "model_type": "qwen3_moe",
        "num_experts": h.experts,
        "num_experts_per_tok": h.chosen,
        "moe_intermediate_size": h.expert_width or h.mlp_width // h.chosen,
        "intermediate_size": h.mlp_width or h.expert_width,
        "norm_topk_prob": True,
    }
