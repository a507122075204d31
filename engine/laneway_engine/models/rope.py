"""Rotary position embedding (rope) takes its frequencies from a config, in any of its forms."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from laneway_engine.contract import LoadError

Positive = Annotated[float, Meta(gt=0)]


class RopeScaling(Struct, frozen=True):
    """This holds config.json's `rope_scaling` or `rope_parameters`, for `frequencies` to apply.

    It says how rotary position embedding (rope) is stretched to a longer context.
    """

    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: int = 8192


def frequencies(head_dim: int, theta: float, scaling: RopeScaling | None) -> tuple[float, ...]:
    """Return rotary embedding's radians per position, for each pair of a head's dimensions.

    A `rope_theta` in `scaling` overrides `theta`. Raise LoadError for a scaling other than default,
    linear or llama3.
    """
    scaling = scaling or RopeScaling()
    plain = [(scaling.rope_theta or theta) ** (-i / head_dim) for i in range(0, head_dim, 2)]
    match scaling.rope_type or scaling.type:
        case "default":
            return tuple(plain)
        case "linear":
            return tuple(frequency / scaling.factor for frequency in plain)
        case "llama3":
            return tuple(_scale_as_llama3(frequency, scaling) for frequency in plain)
        case kind:
            raise LoadError(
                f"rope scaling {kind!r} is not supported; default, linear and llama3 are"
            )


def _scale_as_llama3(frequency: float, s: RopeScaling) -> float:
    """Apply Llama 3's rope scaling to one frequency.

    A low frequency is divided by the factor, a high one stays, and those between are blended.
    """
    turns = s.original_max_position_embeddings * frequency / math.tau
    if turns >= s.high_freq_factor:
        return frequency
    kept = 0.0
    if turns > s.low_freq_factor:
        kept = (turns - s.low_freq_factor) / (s.high_freq_factor - s.low_freq_factor)
    return frequency * (kept + (1 - kept) / s.factor)
