"""Sparse Qwen3.5 has a mixture of experts in place of each MLP, and one expert for every token."""

from laneway_engine.models import qwen3_5
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Experts, Size, gated_mlp
from laneway_engine.models.operations import Rows


class Config(qwen3_5.Config, kw_only=True):
    """This holds the config.json of a sparse Qwen3.5's text model: Qwen3.5's, and the experts."""

    intermediate_size: Size = 1  # not used
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's experts, which read `h` and add their output into `x`."""
        mlp = f"model.layers.{layer}.mlp"
        shared = gated_mlp(g, h, f"{mlp}.shared_expert", self.shared_expert_intermediate_size)
        g.add_gated(shared, g.scores(h, f"{mlp}.shared_expert_gate", 1), add_to=x)
        g.mix_experts(
            h,
            g.scores(h, f"{mlp}.gate", self.num_experts),
            self.num_experts_per_tok,
            lambda rows: gated_mlp(g, rows, f"{mlp}.experts", self.moe_intermediate_size),
            add_to=x,
        )
