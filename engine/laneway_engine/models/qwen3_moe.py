"""Sparse Qwen3 is Qwen3 with a mixture of experts in place of most MLPs, or all."""

from laneway_engine.models import qwen3
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Experts, Size, gated_mlp
from laneway_engine.models.operations import Rows


class Config(qwen3.Config, kw_only=True):
    """This holds a sparse Qwen3's config.json: Qwen3's fields, and which layers have experts."""

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: Experts = 128
    num_local_experts: Experts | None = None  # transformers 5 writes `num_experts` so
    num_experts_per_tok: Experts = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        """Return the size of every layer's sliding window, if there is one."""
        return self.sliding_window if self.use_sliding_window else None

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's experts or MLP, which read `h` and add their output into `x`."""
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            super().add_mlp(g, h, layer, x)
            return
        mlp = f"model.layers.{layer}.mlp"
        g.mix_experts(
            h,
            g.scores(h, f"{mlp}.gate", self.num_local_experts or self.num_experts),
            self.num_experts_per_tok,
            lambda rows: gated_mlp(g, rows, f"{mlp}.experts", self.moe_intermediate_size),
            renormalise=self.norm_topk_prob,
            add_to=x,
        )
