"""Dense Qwen3 is Qwen2 with a norm on each query and key in place of the biases."""

from laneway_engine.models import llama, qwen2
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Size
from laneway_engine.models.operations import Rows


class Config(qwen2.Config, kw_only=True):
    """This holds a Qwen3 config.json: Qwen2's fields, with `head_dim` 128 by default."""

    head_dim: Size | None = 128

    def qkv(self, g: GraphBuilder, h: Rows, attention: str) -> list[Rows]:
        """Lay out the query, key and value heads, with a norm on each query and key."""
        q, k, v = llama.Config.qkv(self, g, h, attention)
        return [g.norm(q, f"{attention}.q_norm"), g.norm(k, f"{attention}.k_norm"), v]
