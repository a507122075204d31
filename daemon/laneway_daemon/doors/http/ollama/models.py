"""Describes a model as Ollama does, as far as the daemon's status tells."""

import hashlib

from laneway_abi.protocol.records import ModelStatus
from laneway_daemon.doors.http.translation.fields import Json

_FAMILY = "laneway"  # clients only need it to find the context's length, which is filed under it
_NO_EXPIRY = "2200-01-01T00:00:00Z"  # without a time, clients show the model as stopping


def listed(model: ModelStatus) -> Json:
    return {
        "name": model.name,
        "model": model.name,
        "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
        "size": 0,  # on disk, which is not known here
        "details": _details(model),
    }


def running(model: ModelStatus) -> Json:
    return listed(model) | {
        "size": model.memory_bytes,
        "size_vram": 0,
        "context_length": model.context,
        "expires_at": _NO_EXPIRY,
    }


def shown(model: ModelStatus) -> Json:
    """The context is known only while the model is loaded."""
    context = {f"{_FAMILY}.context_length": model.context} if model.context else {}
    return {
        "modelfile": "",
        "template": "",
        "parameters": f"num_ctx {model.context}" if model.context else "",
        "details": _details(model),
        "model_info": {"general.architecture": _FAMILY, "general.basename": model.name, **context},
        "capabilities": ["completion", "tools"],
    }


def _details(model: ModelStatus) -> Json:
    return {
        "parent_model": "",
        "format": "gguf" if model.engine == "llama.cpp" else "safetensors",
        "family": _FAMILY,
        "families": [_FAMILY],
        "parameter_size": "",
        "quantization_level": model.weights.upper(),
    }
