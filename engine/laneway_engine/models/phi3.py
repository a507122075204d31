"""Phi-3 and Phi-4 are Llama with fused projections, and a rope that may turn part of each head."""

from msgspec.structs import replace

from laneway_engine.kernels.binding import Activation
from laneway_engine.models import llama
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Size
from laneway_engine.models.operations import Rows
from laneway_engine.models.rope import (
    Length,
    Rope,
    RopeScaling,
    Share,
    scale_rope,
    turned_dimensions,
)


class Config(llama.Config, kw_only=True):
    """This holds a Phi-3 or Phi-4 config.json: Llama's fields, a window and more about rope."""

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Length = 4096
    partial_rotary_factor: Share = 1.0
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    def window(self, layer: int) -> int | None:
        """Return the size of every layer's sliding window, if there is one."""
        return self.sliding_window

    def qkv(self, g: GraphBuilder, h: Rows, attention: str) -> list[Rows]:
        """Lay out the query, key and value heads, from their one projection."""
        fused = {f"{attention}.qkv_proj": sum(self.heads.projections(attention).values())}
        return self.heads.split(g.matmul(h, fused, bias=self.attention_bias))

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's MLP, which has one projection for its gate and up."""
        mlp = f"model.layers.{layer}.mlp"
        h = g.matmul(h, {f"{mlp}.gate_up_proj": 2 * self.intermediate_size}, bias=self.mlp_bias)
        h = g.activate(Activation.SILU, *h.halves())
        g.matmul(h, {f"{mlp}.down_proj": x.width}, bias=self.mlp_bias, add_to=x)

    def rope(self, context: int | None) -> Rope:
        """Return the rotary embedding, or raise LoadError if it would not turn whole pairs."""
        s = self.rope_scaling or self.rope_parameters or RopeScaling()
        dimensions = turned_dimensions(self.heads.dim, s, self.partial_rotary_factor)
        s = replace(
            s,
            # The first Phi-3 configs have these names for LongRoPE.
            rope_type="longrope" if s.kind in ("su", "yarn") else s.kind,
            original_max_position_embeddings=self.original_max_position_embeddings,
        )
        longest = self.max_position_embeddings
        return scale_rope(dimensions, self.rope_theta, s, longest=longest, context=context)
