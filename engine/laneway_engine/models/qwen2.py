"""Qwen2 and Qwen2.5 are Llama with biases on queries, keys and values.

Their upper layers may have a sliding window.
"""

from laneway_engine.models import llama
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Size
from laneway_engine.models.operations import Rows


class Config(llama.Config, kw_only=True):
    """This holds a Qwen2 or Qwen2.5 config.json: Llama's fields, and which layers have a window."""

    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28

    def window(self, layer: int) -> int | None:
        """Return the size of a layer's sliding window, or None if it sees every position."""
        slides = self.has_sliding_window(layer, unless_listed=layer >= self.max_window_layers)
        return self.sliding_window if self.use_sliding_window and slides else None

    def qkv(self, g: GraphBuilder, h: Rows, attention: str) -> list[Rows]:
        """Lay out the query, key and value heads, whose projections always have biases."""
        return self.heads.split(g.matmul(h, self.heads.projections(attention), bias=True))
