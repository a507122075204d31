"""Phi-3 and Phi-4 are Llama with fused projections, and a rope that may turn part of each head."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from laneway_engine.contract import LoadError
from laneway_engine.models import llama
from laneway_engine.models.decoder import Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.rope import Length, Rope, RopeScaling, scale_rope


class Config(llama.Config, kw_only=True):
    """This holds a Phi-3 or Phi-4 config.json: Llama's fields, a window and more about rope."""

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Length = 4096
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    def qkv_modules(self, attention: str) -> dict[str, int]:
        """Return the name and output width of a layer's one query, key and value projection."""
        return {f"{attention}.qkv_proj": sum(super().qkv_modules(attention).values())}

    def gate_up_modules(self, mlp: str) -> dict[str, int]:
        """Return the name and output width of an MLP's one gate and up projection."""
        return {f"{mlp}.gate_up_proj": 2 * self.intermediate_size}

    def rope(self, context: int | None) -> Rope:
        """Return the rotary embedding, or raise LoadError if it would not turn whole pairs."""
        s = self.rope_scaling or self.rope_parameters or RopeScaling()
        dimensions = int(self.heads.dim * (s.partial_rotary_factor or self.partial_rotary_factor))
        if dimensions % 2 or not dimensions:
            raise LoadError(f"rope cannot turn {dimensions} of a head's dimensions in pairs")
        s = replace(
            s,
            # The first Phi-3 configs have these names for LongRoPE.
            rope_type="longrope" if s.kind in ("su", "yarn") else s.kind,
            original_max_position_embeddings=self.original_max_position_embeddings,
        )
        longest = self.max_position_embeddings
        return scale_rope(dimensions, self.rope_theta, s, longest=longest, context=context)


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Phi-3's forward pass."""
    return llama.forward(c, context, window=lambda layer: c.sliding_window)
