"""Rotary position embedding (rope) takes its frequencies from a config, in any of its forms."""

import math
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from laneway_engine.contract import LoadError, Unsupported

MAX_SIZE = 2**24
Positive = Annotated[float, Meta(ge=1e-9, le=1e18)]  # so that every frequency fits in float32
Share = Annotated[float, Meta(gt=0, le=1)]
Length = Annotated[int, Meta(gt=1, le=MAX_SIZE)]


class RopeScaling(Struct, frozen=True):
    """This holds config.json's `rope_scaling` or `rope_parameters`, for `scale_rope` to apply.

    It says how rotary position embedding (rope) is stretched to a longer context.
    """

    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: Share | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Length | None = None
    attention_factor: Positive | None = None  # YaRN's and LongRoPE's
    # Llama 3's
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN's
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Annotated[float, Meta(ge=0, le=1e3)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0, le=1e3)] | None = None
    truncate: bool = True
    # LongRoPE's, which divide the frequencies one by one
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    @property
    def kind(self) -> str:
        """Return the name of the scaling, which older configs call `type`."""
        return self.rope_type or self.type


class Rope(NamedTuple):
    """This holds the constants of one rotary embedding, and the longest context that it allows."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions
    scale: float  # of the cosines and sines
    longest_context: int


def turned_dimensions(head_dim: int, scaling: RopeScaling, default_share: float) -> int:
    """Return how many of a head's dimensions rope turns, or raise LoadError unless they pair up."""
    dimensions = int(head_dim * (scaling.partial_rotary_factor or default_share))
    if dimensions % 2 or not dimensions:
        raise LoadError(f"rope cannot turn {dimensions} of a head's dimensions in pairs")
    return dimensions


def scale_rope(
    dimensions: int, theta: float, scaling: RopeScaling | None, *, longest: int, context: int | None
) -> Rope:
    """Return the rotary embedding that turns `dimensions` of each head, as transformers has it.

    `longest` is the config's `max_position_embeddings`, and `context` is as for `graph_for`. A
    `rope_theta` in `scaling` overrides `theta`. Raise Unsupported for an unknown kind of scaling,
    and LoadError if its fields do not fit together.
    """
    s = scaling or RopeScaling()
    theta, original = s.rope_theta or theta, s.original_max_position_embeddings or longest
    plain = tuple(theta ** (-i / dimensions) for i in range(0, dimensions, 2))
    match s.kind:
        case "default":
            return Rope(plain, 1.0, longest)
        case "linear":
            return Rope(tuple(frequency / (s.factor or 1.0) for frequency in plain), 1.0, longest)
        case "proportional":  # the slowest pairs do not turn at all
            turned = int((s.partial_rotary_factor or 1.0) * len(plain))
            frequencies = (f / (s.factor or 1.0) * (i < turned) for i, f in enumerate(plain))
            return Rope(tuple(frequencies), 1.0, longest)
        case "llama3":
            return Rope(tuple(_scale_as_llama3(f, s, original) for f in plain), 1.0, longest)
        case "yarn":
            factor = s.factor or longest / original
            # Qwen's configs add YaRN but leave `max_position_embeddings` at the original length.
            stretched = int((s.original_max_position_embeddings or 0) * factor)
            return Rope(
                _scale_as_yarn(plain, theta, s, factor, original),
                s.attention_factor or yarn_scale(factor, s.mscale, s.mscale_all_dim),
                max(longest, min(stretched, MAX_SIZE)),
            )
        case "longrope":
            # transformers changes factors when a sequence outgrows the original length, and so
            # changes its earlier tokens' keys. Like llama.cpp, choose once, by the context.
            divisors = s.long_factor if (context or longest) > original else s.short_factor
            if not len(s.short_factor) == len(s.long_factor) == len(plain):
                raise LoadError(
                    f"LongRoPE needs {len(plain)} short and long factors, "
                    f"and has {len(s.short_factor)} and {len(s.long_factor)}"
                )
            stretch = max(s.factor or longest / original, 1.0)
            return Rope(
                tuple(f / divisor for f, divisor in zip(plain, divisors, strict=True)),
                s.attention_factor or math.sqrt(1 + math.log(stretch, max(original, 2))),
                longest,
            )
        case kind:
            raise Unsupported(
                f"rope scaling {kind!r} is not supported; "
                "default, linear, proportional, llama3, yarn and longrope are"
            )


def _scale_as_llama3(frequency: float, s: RopeScaling, original: int) -> float:
    """Apply Llama 3's rope scaling to one frequency, for an `original` length of context.

    A low frequency is divided by the factor, a high one stays, and those between are blended.
    """
    turns = original * frequency / math.tau
    if turns >= s.high_freq_factor:
        return frequency
    kept = 0.0
    if turns > s.low_freq_factor:
        kept = (turns - s.low_freq_factor) / (s.high_freq_factor - s.low_freq_factor)
    return frequency * (kept + (1 - kept) / (s.factor or 1.0))


def _scale_as_yarn(
    plain: tuple[float, ...], theta: float, s: RopeScaling, factor: float, original: int
) -> tuple[float, ...]:
    """Apply YaRN to the `plain` frequencies, or raise LoadError if `theta` is 1 or less.

    One that makes over `beta_fast` turns in the `original` length stays, one that makes under
    `beta_slow` is divided by `factor`, and those between are blended by their index.
    """
    if theta <= 1:
        raise LoadError(f"YaRN needs a rope base above 1, not {theta}")
    first, last = (
        len(plain) * math.log(original / (turns * math.tau), theta)
        for turns in (s.beta_fast or 32, s.beta_slow or 1)
    )
    if s.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    shares = (min(max((i - first) / (last - first or 0.001), 0), 1) for i in range(len(plain)))
    return tuple(f * (1 - share + share / factor) for f, share in zip(plain, shares, strict=True))


def yarn_scale(factor: float, mscale: float | None = None, all_dim: float | None = None) -> float:
    """Return what YaRN multiplies the cosines and sines by, to stretch a context `factor` times.

    `mscale` and `all_dim` are the config's `mscale` and `mscale_all_dim`. Either alone is ignored.
    """
    growth = 0.1 * math.log(max(factor, 1.0))
    return (1 + mscale * growth) / (1 + all_dim * growth) if mscale and all_dim else 1 + growth
