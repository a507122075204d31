"""A model is described as Ollama does it."""

import json

from laneway_abi.protocol.records import ModelDetails, ModelSummary
from laneway_abi.quantities import format_count
from laneway_daemon.doors.http.translation.fields import Json

_NO_EXPIRY = "2200-01-01T00:00:00Z"  # Ollama too gives a distant time, which shows as "Forever"
_NO_TIME = "0001-01-01T00:00:00Z"
_SIGNS = {"tools": "tools", "insert": ".Suffix"}
_OPTION_NAMES = {
    "penalty_window": "repeat_last_n",
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}


def describe_for_tags(model: ModelSummary) -> Json:
    """Return a model as /api/tags lists it."""
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": model.modified_at or _NO_TIME,
        "digest": model.digest,
        "size": model.size_bytes,
        "details": _describe_details(model),
        "capabilities": model.capabilities,
    }


def describe_for_ps(model: ModelSummary) -> Json:
    """Return a loaded model as /api/ps lists it."""
    return describe_for_tags(model) | {
        "size": model.memory_bytes,
        "size_vram": 0,
        "context_length": model.context,
        "expires_at": model.expires_at or _NO_EXPIRY,
    }


def describe_for_show(model: ModelDetails) -> Json:
    """Return a model as /api/show describes it.

    Clients look for the context under the architecture's name. Release 0.1.0 gave it as "laneway".
    """
    options = ({"num_ctx": model.context} if model.context else {}) | model.options
    parameters = [
        f"{_OPTION_NAMES.get(name, name)} {json.dumps(each, ensure_ascii=False)}"
        for name, value in options.items()
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    families = (model.family, "laneway") if model.context and model.family else ()
    return {
        "modelfile": "",
        "template": model.template + "".join(f"{{# {word} #}}" for word in _template_signs(model)),
        "system": model.system,
        "parameters": "\n".join(parameters),
        "details": _describe_details(model),
        "model_info": {
            "general.architecture": model.family,
            "general.basename": model.name,
            "general.parameter_count": model.parameters,
            **{f"{family}.context_length": model.context for family in families},
        },
        "capabilities": model.capabilities,
        "modified_at": model.modified_at or _NO_TIME,
    }


def _template_signs(model: ModelDetails) -> list[str]:
    """Return the words that clients look for in a template, and that this one lacks."""
    signs = (word for able, word in _SIGNS.items() if able in model.capabilities)
    return [word for word in signs if word not in model.template]


def _describe_details(model: ModelSummary) -> Json:
    """Return the `details` that every description of a model has."""
    return {
        "parent_model": "",
        "format": model.format,
        "family": model.family,
        "families": [model.family],
        "parameter_size": format_count(model.parameters) if model.parameters else "",
        "quantization_level": model.quantisation.upper(),
    }
