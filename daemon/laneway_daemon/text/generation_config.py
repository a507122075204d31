"""A checkpoint's generation settings are read as their authors meant them.

They are written for many engines, which say "off" in different ways, and the operator who
downloads a model cannot be asked to mend them. Only a value that means nothing is refused.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.protocol.options import Fraction, RepetitionFactor, TemperatureValue, TokenId

# Each setting's type, and what a number below and above that type's range stands for.
_RANGES: dict[str, tuple[Any, float, float]] = {
    "temperature": (TemperatureValue, 0, 100),
    "top_k": (TokenId, 0, 0),  # no vocabulary has more tokens than there are ids
    "top_p": (Fraction, 1, 1),
    "min_p": (Fraction, 0, 0),
    "repetition_penalty": (RepetitionFactor, 1, 1),
}

T = TypeVar("T")


def read_sampling_defaults(stated: Mapping[str, object]) -> SamplingDefaults:
    """Return a checkpoint's sampling defaults, or raise a ValueError that names the bad one."""
    defaults: dict[str, Any] = {name: _read_number(name, stated.get(name)) for name in _RANGES}
    if (do_sample := stated.get("do_sample")) is not None:
        defaults["do_sample"] = _convert("do_sample", do_sample, bool)
    return SamplingDefaults(**defaults)


def read_token_ids(stated: Mapping[str, object], name: str) -> set[int]:
    """Return the token ids under the config key `name`, which holds one id or a list of them.

    Null and negative ids are left out. Raise ValueError for a value that is not an integer.
    """
    listed = value if isinstance(value := stated.get(name), list) else [value]
    ids = (_convert(name, each, int) for each in listed if each is not None)
    return {token for token in ids if token >= 0}


def _read_number(name: str, value: object) -> float | None:
    """Parse a checkpoint's sampling setting, or return None if it is null, false or NaN.

    A number outside the range that a request may give is replaced by its fallback in `_RANGES`.
    """
    if value is None or value is False or math.isnan(number := _convert(name, value, float)):
        return None
    kind, below, above = _RANGES[name]
    try:
        in_range: float = msgspec.convert(round(number) if name == "top_k" else number, kind)
    except (msgspec.ValidationError, OverflowError):
        return below if number < 1 else above
    return in_range


def _convert(name: str, value: object, kind: type[T]) -> T:
    """Convert a value to `kind` leniently ("40" becomes 40), or raise ValueError with `name`."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from None
