"""Dense Qwen3 is Qwen2 with a norm on each query and key in place of the biases."""

from laneway_engine.models import llama, qwen2
from laneway_engine.models.decoder import Size
from laneway_engine.models.graph import Graph


class Config(qwen2.Config, kw_only=True):
    """This holds a Qwen3 config.json: Qwen2's fields, with `head_dim` 128 by default."""

    head_dim: Size | None = 128


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Qwen3's forward pass."""
    return llama.forward(c, context, window=c.window, qk_norm=True)
