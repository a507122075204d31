"""The architectures that the native engine runs, one file each."""

from typing import Any

import msgspec

from laneway_engine.contract import LoadError
from laneway_engine.models import llama
from laneway_engine.models.graph import Graph

_ARCHITECTURES = {"llama": llama}


def graph_for(config: dict[str, Any]) -> Graph:
    """The forward pass that a checkpoint's config.json describes."""
    kind = str(config.get("model_type"))
    if kind not in _ARCHITECTURES:
        raise LoadError(
            f"the architecture {kind!r} is not supported; these are: {', '.join(_ARCHITECTURES)}"
        )
    if config.get("quantization_config"):
        raise LoadError(
            "the checkpoint is already quantised (quantization_config); use the original one"
        )
    module = _ARCHITECTURES[kind]
    try:
        graph: Graph = module.forward(msgspec.convert(config, module.Config))
    except msgspec.ValidationError as error:
        raise LoadError(f"config.json: {error}") from None
    return graph
