"""Granite is Llama with four multipliers."""

from laneway_engine.models import llama
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import gated_mlp
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Rows
from laneway_engine.models.rope import Positive


class Config(llama.Config, kw_only=True):
    """This holds a Granite config.json: Llama's fields, and the multipliers."""

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's MLP, which reads `h` and adds a share of its output into `x`."""
        mlp, scale = f"model.layers.{layer}.mlp", self.residual_multiplier
        gated_mlp(g, h, mlp, self.intermediate_size, bias=self.mlp_bias, scale=scale, add_to=x)


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Granite's forward pass."""
    return llama.forward(
        c,
        context,
        embedding_scale=c.embedding_multiplier,
        score_scale=c.attention_multiplier,
        attention_scale=c.residual_multiplier,
        logit_scale=1 / c.logits_scaling,
    )
