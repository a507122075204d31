"""Each architecture that the native engine runs is one file in this package."""

from collections.abc import Callable
from typing import Any

import msgspec

from laneway_engine.contract import LoadError
from laneway_engine.models import gemma3, llama, mistral, phi3, qwen2, qwen3, smollm3
from laneway_engine.models.graph import Graph

_BY_MODEL_TYPE: dict[str, tuple[type, Callable[[Any, int | None], Graph]]] = {
    "gemma3": (gemma3.VisionConfig, gemma3.forward_text_only),
    "gemma3_text": (gemma3.Config, gemma3.forward),
    "llama": (llama.Config, llama.forward),
    "mistral": (mistral.Config, mistral.forward),
    "phi3": (phi3.Config, phi3.forward),
    "qwen2": (qwen2.Config, qwen2.forward),
    "qwen3": (qwen3.Config, qwen3.forward),
    "smollm3": (smollm3.Config, smollm3.forward),
}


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
    if kind not in _BY_MODEL_TYPE:
        raise LoadError(
            f"the architecture {kind!r} is not supported in safetensors; these are: "
            f"{', '.join(_BY_MODEL_TYPE)}. A GGUF of it may work"
        )
    if quantised := config.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else None
        raise LoadError(
            f"the checkpoint is already quantised ({str(method or 'somehow').upper()}); "
            "use the original one, or a GGUF"
        )
    config_type, forward = _BY_MODEL_TYPE[kind]
    try:
        return forward(msgspec.convert(config, config_type), context)
    except msgspec.ValidationError as error:
        raise LoadError(f"{source}: {error}") from None
