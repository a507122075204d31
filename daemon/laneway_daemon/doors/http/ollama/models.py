"""A model is described as Ollama does it, as far as the daemon's status tells."""

import hashlib

from laneway_abi.protocol.records import ModelKind, ModelStatus
from laneway_daemon.doors.http.translation.fields import Json

_FAMILY = "laneway"  # clients only need it to find the context's length, which is filed under it
_NO_EXPIRY = "2200-01-01T00:00:00Z"  # without a time, clients show the model as stopping


def describe_for_tags(model: ModelStatus) -> Json:
    """Return a model as /api/tags lists it."""
    return {
        "name": model.name,
        "model": model.name,
        "digest": hashlib.sha256(model.name.encode(errors="replace")).hexdigest(),
        "size": 0,  # on disk, which is not known here
        "details": _describe_details(model),
    }


def describe_for_ps(model: ModelStatus) -> Json:
    """Return a loaded model as /api/ps lists it."""
    return describe_for_tags(model) | {
        "size": model.memory_bytes,
        "size_vram": 0,
        "context_length": model.context,
        "expires_at": _NO_EXPIRY,
    }


def describe_for_show(model: ModelStatus, kind: ModelKind) -> Json:
    """Return a model as /api/show describes it. Its context is known only while it is loaded."""
    context = {f"{_FAMILY}.context_length": model.context} if model.context else {}
    return {
        "modelfile": "",
        "template": "",
        "parameters": f"num_ctx {model.context}" if model.context else "",
        "details": _describe_details(model),
        "model_info": {"general.architecture": _FAMILY, "general.basename": model.name, **context},
        "capabilities": ["completion", "tools"] if kind == "chat" else [kind],
    }


def _describe_details(model: ModelStatus) -> Json:
    """Return the `details` that every description of a model has."""
    return {
        "parent_model": "",
        "format": model.format,
        "family": _FAMILY,
        "families": [_FAMILY],
        "parameter_size": "",
        "quantization_level": model.weights.upper(),
    }
