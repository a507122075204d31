"""Mistral is Llama with a sliding window."""

from laneway_engine.models import llama
from laneway_engine.models.decoder import Size


class Config(llama.Config, kw_only=True):
    """This holds a Mistral checkpoint's config.json: Llama's fields, and a sliding window."""

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int | None:
        """Return the size of every layer's sliding window, if there is one."""
        return self.sliding_window
