"""A GGUF states a model's sizes and settings in the metadata keys that its architecture prefixes.

The native engine computes what llama.cpp does from a file, or declines the file. So a key that is
not known here is refused, unless its value is zero.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, field

from laneway_engine.checkpoint.gguf.header import quoted
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.models.decoder import Count, Experts, Size
from laneway_engine.models.rope import Positive

_Factor = Annotated[float, Meta(ge=0, le=1e9)]  # 0 means that there is none

# These change nothing in a text model's logits.
_IGNORED_PREFIXES = ("vision.", "mm.")
_IGNORED_KEYS = {
    "attention.head_dim",  # Ollama writes it beside attention.key_length
    "attention.layer_norm_epsilon",
    "classifier.output_labels",
    *(f"dense_{layer}_feat_{end}" for layer in (2, 3) for end in ("in", "out")),  # as the tensors
    "normalize_embeddings",  # Ollama writes it
    "pooling_type",  # which pooling.py reads
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",  # the embedding table decides
}
# The native engine runs a file only if each of these is absent or has this value.
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_PER_LAYER_KEYS = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
_FEATURES = {  # what a refusal calls the commonest keys
    "attention.causal": "two-way attention",
    "attention.max_alibi_bias": "ALiBi",
    "attn_logit_softcapping": "soft-capping",
    "expert_count": "a mixture of experts",
    "expert_used_count": "a mixture of experts",
    "final_logit_softcapping": "soft-capping",
}


class Hyperparameters(Struct, kw_only=True):
    """This holds the keys that every native architecture may have, with llama.cpp's defaults."""

    layers: Annotated[int, Meta(gt=0, le=1024)] = field(name="block_count")
    context: Size = field(name="context_length")
    width: Size = field(name="embedding_length")
    mlp_width: Size = field(name="feed_forward_length")
    heads: Size = field(name="attention.head_count")
    kv_heads: Size | None = field(name="attention.head_count_kv", default=None)
    key_length: Size | None = field(name="attention.key_length", default=None)
    value_length: Size | None = field(name="attention.value_length", default=None)
    epsilon: _Factor = field(name="attention.layer_norm_rms_epsilon")
    rope_dimensions: Size | None = field(name="rope.dimension_count", default=None)
    rope_base: Positive = field(name="rope.freq_base", default=1e4)
    scaling: str = field(name="rope.scaling.type", default="linear")
    factor: _Factor | None = field(name="rope.scaling.factor", default=None)
    old_factor: _Factor = field(name="rope.scale_linear", default=0.0)
    original_context: Count = field(name="rope.scaling.original_context_length", default=0)
    attention_factor: Positive = field(name="rope.scaling.attn_factor", default=1.0)
    # The values of any `varying` keys that are lists. Their own fields get the largest.
    by_layer: dict[str, list[Count]] = {}

    varying: ClassVar[tuple[str, ...]] = ()

    @property
    def head_dim(self) -> int:
        """Return the size of a query or key head."""
        return self.key_length or self.width // self.heads

    def of_each_layer(self, key: str, usual: int) -> list[int]:
        """Return each layer's value of a `varying` key, which is `usual` unless listed."""
        values = self.by_layer.get(key, [usual] * self.layers)
        if len(values) != self.layers:
            raise LoadError(f"the GGUF's {key} has {len(values)} of its {self.layers} layers")
        return values


class EncoderHyperparameters(Hyperparameters, kw_only=True):
    """This holds the keys of BERT and nomic-bert, whose norms are layer norms."""

    epsilon: _Factor = field(name="attention.layer_norm_epsilon")
    rms_epsilon: _Factor = field(name="attention.layer_norm_rms_epsilon", default=0.0)  # unused
    causal: Literal[False] = field(name="attention.causal", default=False)


class Phi3Hyperparameters(Hyperparameters, kw_only=True):
    """This adds the window that a Phi-3 file states. llama.cpp reads it, and then applies none."""

    window: Count = field(name="attention.sliding_window", default=0)


class Gemma3Hyperparameters(Hyperparameters, kw_only=True):
    """This adds Gemma 3's sliding window: its size, the layers that have it, and their rope."""

    window: Count = field(name="attention.sliding_window", default=0)
    # Either every nth layer has no window, or each layer says whether it has one.
    pattern: Count | list[bool | int] = field(name="attention.sliding_window_pattern", default=6)
    window_rope_base: Positive = field(name="rope.freq_base_swa", default=1e4)


class GemmaEmbeddingHyperparameters(Gemma3Hyperparameters, kw_only=True):
    """This holds EmbeddingGemma's keys, which are Gemma 3's. Its attention is always two-way."""

    causal: bool = field(name="attention.causal", default=False)


class Gemma4Hyperparameters(Hyperparameters, kw_only=True):
    """This adds Gemma 4's keys. Those without "swa" in their names are for its full layers."""

    window: Size = field(name="attention.sliding_window")
    pattern: list[bool | int] = field(name="attention.sliding_window_pattern")
    window_rope_base: Positive = field(name="rope.freq_base_swa", default=1e4)
    window_key_length: Size = field(name="attention.key_length_swa")
    window_value_length: Size = field(name="attention.value_length_swa")
    window_rope_dimensions: Size | None = field(name="rope.dimension_count_swa", default=None)
    shared_kv_layers: Count = field(name="attention.shared_kv_layers", default=0)
    layer_input_width: Count = field(name="embedding_length_per_layer_input")
    logit_cap: _Factor = field(name="final_logit_softcapping", default=30.0)
    experts: Count = field(name="expert_count", default=0)
    chosen: Count = field(name="expert_used_count", default=0)
    expert_width: Count = field(name="expert_feed_forward_length", default=0)

    varying: ClassVar[tuple[str, ...]] = ("feed_forward_length", "attention.head_count_kv")


class GraniteHyperparameters(Hyperparameters, kw_only=True):
    """This adds Granite's multipliers, of which 0 means that there is none, and any experts."""

    logit_scale: Positive
    residual_scale: _Factor = 0.0
    embedding_scale: _Factor = 0.0
    score_scale: _Factor = field(name="attention.scale", default=0.0)
    has_rope: bool = field(name="rope.scaling.finetuned", default=True)
    experts: Count = field(name="expert_count", default=0)
    chosen: Count = field(name="expert_used_count", default=0)


class SparseHyperparameters(Hyperparameters, kw_only=True):
    """This adds the experts of an architecture that has them in every layer."""

    mlp_width: Count = field(name="feed_forward_length", default=0)
    experts: Experts = field(name="expert_count")
    chosen: Experts = field(name="expert_used_count")
    expert_width: Count = field(name="expert_feed_forward_length", default=0)


class GptOssHyperparameters(SparseHyperparameters, kw_only=True):
    """This adds the window that every other layer of gpt-oss has."""

    window: Size = field(name="attention.sliding_window")


class Lfm2Hyperparameters(Hyperparameters, kw_only=True):
    """This adds LFM2's convolution, which the layers without KV heads have."""

    taps: Size = field(name="shortconv.l_cache")

    varying: ClassVar[tuple[str, ...]] = ("attention.head_count_kv",)


class Qwen35Hyperparameters(Hyperparameters, kw_only=True):
    """This adds Qwen3.5's delta rule, any experts, and the draft layers that end its file."""

    mlp_width: Count = field(name="feed_forward_length", default=0)  # a sparse one has none
    taps: Size = field(name="ssm.conv_kernel")
    state_size: Size = field(name="ssm.state_size")
    key_heads: Size = field(name="ssm.group_count")
    value_heads: Size = field(name="ssm.time_step_rank")
    value_width: Size = field(name="ssm.inner_size")
    interval: Size = field(name="full_attention_interval", default=4)
    recurrent: list[bool | int] | None = field(name="attention.recurrent_layers", default=None)
    rope_sections: list[int] = field(name="rope.dimension_sections")  # all alike for text
    draft_layers: Count = field(name="nextn_predict_layers", default=0)
    experts: Count = field(name="expert_count", default=0)
    chosen: Count = field(name="expert_used_count", default=0)
    expert_width: Count = field(name="expert_feed_forward_length", default=0)
    shared_width: Count = field(name="expert_shared_feed_forward_length", default=0)


_BY_ARCHITECTURE: dict[str, type[Hyperparameters]] = {
    "bert": EncoderHyperparameters,  # XLM-RoBERTa's files say so too
    "gemma-embedding": GemmaEmbeddingHyperparameters,
    "gemma3": Gemma3Hyperparameters,
    "gemma4": Gemma4Hyperparameters,
    "gpt-oss": GptOssHyperparameters,
    "granite": GraniteHyperparameters,
    "granitemoe": GraniteHyperparameters,
    "lfm2": Lfm2Hyperparameters,
    "llama": Hyperparameters,  # Mistral's files say so too
    "nomic-bert": EncoderHyperparameters,
    "phi3": Phi3Hyperparameters,
    "qwen2": Hyperparameters,
    "qwen3": Hyperparameters,
    "qwen35": Qwen35Hyperparameters,
    "qwen35moe": Qwen35Hyperparameters,
    "qwen3moe": SparseHyperparameters,
    "smollm3": Hyperparameters,
}


def read_architecture(metadata: Mapping[str, Any]) -> str:
    """Return GGUF's name for a model's architecture.

    Raise Unsupported if the native engine lacks it, and LoadError if the file holds no model.
    """
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type")
    if kind == "adapter":
        raise LoadError("the GGUF is an adapter, not a model; use a model that it is merged into")
    if kind in ("mmproj", "projector") or architecture == "clip":
        raise LoadError("the GGUF is an image or audio projector, not a model; name the model")
    if kind == "imatrix" or architecture == "controlvector":
        raise LoadError("the GGUF holds calibration data or a control vector, not a model")
    if not isinstance(architecture, str):
        raise LoadError("the GGUF does not name its architecture (general.architecture)")
    if architecture not in _BY_ARCHITECTURE:
        raise Unsupported(
            f"the architecture {quoted(architecture)} is not supported; "
            f"these are: {', '.join(_BY_ARCHITECTURE)}"
        )
    return architecture


def read_hyperparameters(metadata: Mapping[str, Any], architecture: str) -> Hyperparameters:
    """Return the keys of a native architecture.

    Raise Unsupported if one asks for what the native engine does not do, and LoadError if one is
    missing or invalid.
    """
    prefix, struct = f"{architecture}.", _BY_ARCHITECTURE[architecture]
    own = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    known = {*struct.__struct_encode_fields__, *_IGNORED_KEYS}
    by_layer = {}
    for key, value in own.items():
        if key in struct.varying and isinstance(value, list):
            by_layer[key], own[key] = value, max(value, default=0)
        elif key in _PER_LAYER_KEYS and isinstance(value, list):
            if len(set(value)) != 1:
                raise Unsupported(f"layers that differ in {prefix}{key} are not supported")
            own[key] = value[0]
        elif key in known or key.startswith(_IGNORED_PREFIXES):
            continue
        elif value != _NEUTRAL_VALUES.get(key, 0):
            raise Unsupported(
                f"{_FEATURES.get(key, 'a setting in the GGUF')} is not supported "
                f"({quoted(prefix + key)} is {quoted(value)})"
            )
    try:
        return msgspec.convert(own | {"by_layer": by_layer}, struct)
    except msgspec.ValidationError as error:
        raise LoadError(f"the GGUF's {architecture} metadata is invalid: {error}") from None
