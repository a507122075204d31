"""Sparse Granite is Granite with a mixture of experts in place of each MLP."""

from laneway_engine.models import granite
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Experts, gated_mlp
from laneway_engine.models.operations import Rows


class Config(granite.Config, kw_only=True):
    """This holds a sparse Granite's config.json: Granite's fields, and the numbers of experts."""

    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's experts, which read `h` and add a share of their output into `x`."""
        moe = f"model.layers.{layer}.block_sparse_moe"
        g.mix_experts(
            h,
            g.scores(h, f"{moe}.router.layer", self.num_local_experts),
            self.num_experts_per_tok,
            lambda rows: gated_mlp(g, rows, f"{moe}.experts", self.intermediate_size),
            scale=self.residual_multiplier,
            add_to=x,
        )
