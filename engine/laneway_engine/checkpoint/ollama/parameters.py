"""The `PARAMETER` lines of a Modelfile become a preset's defaults, or else its warnings."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.preset import Preset
from laneway_abi.protocol.options import (
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    Count,
    Fraction,
    Penalty,
    RepetitionFactor,
    TemperatureValue,
)

# Each of these gives a parameter's name here, its type, and what a number up to 0 stands for.
_SAMPLING: dict[str, tuple[str, Any, float]] = {
    "temperature": ("temperature", TemperatureValue, 0),
    "top_k": ("top_k", Count, 0),
    "top_p": ("top_p", Fraction, 0),
    "min_p": ("min_p", Fraction, 0),
    "typical_p": ("typical_p", Fraction, 0),
    "repeat_penalty": ("repetition_penalty", RepetitionFactor, 1),
}
# These say where and how fast a model runs, or how a chat that is too long is cut.
_NO_EFFECT_ON_REPLIES = frozenset(
    {"num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa"}
    | {"low_vram", "f16_kv", "num_keep", "draft_num_predict", "num_gqa"}
    | {"mirostat_eta", "mirostat_tau"}  # they matter only beside `mirostat`, which is reported
)
_OFF = {"tfs_z": 1, "mirostat": 0}  # samplers that Laneway lacks
_USUAL_WINDOW = 64
_Stops = list[Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]]


def read_parameters(parameters: Mapping[str, Any], model_context: int | None) -> Preset:
    """Return a preset with a model's parameters, and a warning for each that is not applied.

    `model_context` is the context that the model was trained for, if known. Raise ValueError for a
    value of the wrong type or out of range.
    """
    unread = {name: value for name, value in parameters.items() if value is not None}
    sampling = _take_sampling(unread)
    penalties = {
        name: _take(unread, name, Penalty) for name in ("presence_penalty", "frequency_penalty")
    }
    window = _take(unread, "repeat_last_n", int)
    if window == 0:  # in Ollama, that turns every penalty off
        sampling["repetition_penalty"], penalties = 1, {}
    elif window is not None or "repetition_penalty" in sampling or any(penalties.values()):
        sampling["penalty_window"] = max(0, window or _USUAL_WINDOW)
    stop = tuple(filter(None, dict.fromkeys(_take(unread, "stop", _Stops) or ())))
    if len(stop) > MAX_STOP_STRINGS:
        raise ValueError(f"it has {len(stop)} stop strings, and the limit is {MAX_STOP_STRINGS}")
    seed = _take_count(unread, "seed")
    max_tokens = _take_count(unread, "num_predict") or None
    context = _take_count(unread, "num_ctx") or None
    warnings = [
        f"the parameter {name[:80]!r} is not supported, so replies may differ from Ollama's"
        for name, value in unread.items()
        if name not in _NO_EFFECT_ON_REPLIES and value != _OFF.get(name)
    ]
    return Preset(
        sampling=SamplingDefaults(**sampling),
        stop=stop,
        seed=seed,
        max_tokens=max_tokens,
        context=context and min(context, model_context or context),
        warnings=tuple(warnings),
        **penalties,
    )


def _take_sampling(unread: dict[str, Any]) -> dict[str, Any]:
    """Remove the parameters that are `SamplingDefaults`, and return them by their names there."""
    sampling = {}
    for parameter, (name, kind, if_not_positive) in _SAMPLING.items():
        if parameter in unread:
            if isinstance(unread[parameter], int | float) and unread[parameter] <= 0:
                unread[parameter] = if_not_positive
            sampling[name] = _take(unread, parameter, kind)
    return sampling


def _take_count(unread: dict[str, Any], name: str) -> int | None:
    """Remove a whole number and return it, or None if it is absent or negative, meaning unset."""
    if isinstance(unread.get(name), int | float) and unread[name] < 0:
        del unread[name]
    count: int | None = _take(unread, name, Count)
    return count


def _take(unread: dict[str, Any], name: str, kind: Any) -> Any:
    """Remove a parameter and return it as a `kind`, or None if it is absent."""
    try:
        return msgspec.convert(unread.pop(name), kind, strict=False) if name in unread else None
    except msgspec.ValidationError as error:
        raise ValueError(f"its parameter {name} is not valid ({error})") from None
