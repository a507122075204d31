"""Each architecture that the native engine runs is one file in this package."""

from collections.abc import Callable
from typing import Any

import msgspec

from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.models import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granitemoe,
    lfm2,
    llama,
    mistral,
    nomic_bert,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from laneway_engine.models.decoder import POOLING_KEY
from laneway_engine.models.graph import Graph

_BY_MODEL_TYPE: dict[str, tuple[type, Callable[[Any, int | None], Graph]]] = {
    "bert": (bert.Config, bert.forward),
    "gemma3_text": (gemma3.Config, gemma3.forward),
    "gemma4_text": (gemma4.Config, gemma4.forward),
    "gemma4_unified_text": (gemma4.UnifiedConfig, gemma4.forward),
    "gpt_oss": (gpt_oss.Config, gpt_oss.forward),
    "granite": (granite.Config, granite.forward),
    "granitemoe": (granitemoe.Config, granite.forward),
    "lfm2": (lfm2.Config, lfm2.forward),
    "llama": (llama.Config, llama.forward),
    "mistral": (mistral.Config, llama.forward),
    "nomic_bert": (nomic_bert.Config, nomic_bert.forward),
    "phi3": (phi3.Config, llama.forward),
    "qwen2": (qwen2.Config, llama.forward),
    "qwen3": (qwen3.Config, llama.forward),
    "qwen3_5_moe_text": (qwen3_5_moe.Config, qwen3_5.forward),
    "qwen3_5_text": (qwen3_5.Config, qwen3_5.forward),
    "qwen3_moe": (qwen3_moe.Config, llama.forward),
    "roberta": (bert.RobertaConfig, bert.forward),
    "smollm3": (smollm3.Config, llama.forward),
    "xlm-roberta": (bert.RobertaConfig, bert.forward),
}
ENCODERS = [
    kind for kind, (config, _) in _BY_MODEL_TYPE.items() if issubclass(config, bert.EncoderConfig)
]
# These wrap a text model, whose type ends in "_text", beside encoders that are ignored.
_WRAPPERS = [kind.removesuffix("_text") for kind in _BY_MODEL_TYPE if kind.endswith("_text")]


def quantisation_of(config: dict[str, Any]) -> str | None:
    """Return the name of the method by which a checkpoint is already quantised, if it is."""
    if not (quantised := config.get("quantization_config")):
        return None
    method = quantised.get("quant_method") if isinstance(quantised, dict) else None
    return str(method or "somehow").upper()


def graph_for(
    config: dict[str, Any], context: int | None = None, *, source: str = "config.json"
) -> Graph:
    """Build the forward pass that a checkpoint's config.json describes.

    `context` is the most tokens that one request will have, or None for the model's own limit. It
    chooses LongRoPE's factors, and never changes which tensors are used. `source` is what an error
    calls the config.

    Raise LoadError if the architecture is unsupported, the checkpoint is already quantised, or a
    field is invalid.
    """
    kind = str(config.get("model_type"))
    if kind not in _BY_MODEL_TYPE and kind not in _WRAPPERS:
        raise LoadError(
            f"the architecture {kind!r} is not supported in safetensors; these are: "
            f"{', '.join(sorted([*_BY_MODEL_TYPE, *_WRAPPERS]))}. A GGUF of it may work"
        )
    if (method := quantisation_of(config)) and (kind, method) != ("gpt_oss", "MXFP4"):
        raise LoadError(
            f"the checkpoint is already quantised ({method}); use the original one, or a GGUF"
        )
    if kind in _WRAPPERS:
        if not isinstance(text := config.get("text_config"), dict):
            raise LoadError(f"{source} has no text_config")
        outer = {key: config[key] for key in config.keys() & {"tie_word_embeddings", POOLING_KEY}}
        kind, config = f"{kind}_text", text | outer
    config_type, forward = _BY_MODEL_TYPE[kind]
    try:
        graph = forward(msgspec.convert(config, config_type), context)
    except msgspec.ValidationError as error:
        raise LoadError(f"{source}: {error}") from None
    if config.get(POOLING_KEY) and not graph.pooling:
        raise Unsupported(f"the architecture {kind!r} is not supported as an embedding model")
    return graph
