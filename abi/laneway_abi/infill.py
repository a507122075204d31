"""A model that can fill in the middle of a text is known by the markers in its vocabulary."""

from collections.abc import Callable
from typing import NamedTuple


class InfillMarkers(NamedTuple):
    """These markers open the prefix, the suffix and the middle.

    A model without the last reads the suffix first, and continues the prefix.
    """

    prefix: str
    suffix: str
    middle: str | None


KNOWN_MARKERS = (
    InfillMarkers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    InfillMarkers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    InfillMarkers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    InfillMarkers(
        "<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"
    ),  # DeepSeek
    InfillMarkers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    InfillMarkers("<PRE>", "<SUF>", "<MID>"),
    InfillMarkers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillMarkers("<|prefix|>", "<|suffix|>", "<|middle|>"),
    InfillMarkers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)


def find_markers(has_token: Callable[[str], bool]) -> InfillMarkers | None:
    """Return the markers of which a vocabulary has all, or None."""
    return next((it for it in KNOWN_MARKERS if all(map(has_token, filter(None, it)))), None)
