"""Mistral is Llama with a sliding window."""

from laneway_engine.models import llama
from laneway_engine.models.decoder import Size
from laneway_engine.models.graph import Graph


class Config(llama.Config, kw_only=True):
    """This holds a Mistral checkpoint's config.json: Llama's fields, and a sliding window."""

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Mistral's forward pass."""
    return llama.forward(
        c,
        context,
        window=lambda layer: (
            c.sliding_window if c.has_sliding_window(layer, unless_listed=True) else None
        ),
    )
