"""Llama's forward pass is the base of several architectures. Names mirror the checkpoint's."""

from typing import Literal

from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import DecoderConfig, gated_mlp
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Rows
from laneway_engine.models.rope import Positive, Rope, RopeScaling, scale_rope


class Config(DecoderConfig, kw_only=True):
    """This holds a Llama checkpoint's config.json, from which `forward` builds the graph.

    Missing fields take transformers' defaults. A related architecture subclasses it, and overrides
    the methods in which it differs.
    """

    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    is_causal: bool = True  # only an embedding model may say no
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None

    def rope(self, context: int | None) -> Rope:
        """Return the rotary embedding for serving a `context`, which is as for `graph_for`."""
        scaling, longest = self.rope_scaling or self.rope_parameters, self.max_position_embeddings
        return scale_rope(
            self.heads.dim, self.rope_theta, scaling, longest=longest, context=context
        )

    def window(self, layer: int) -> int | None:
        """Return the size of a layer's sliding window, or None if it sees every position."""
        return None

    def has_rope(self, layer: int) -> bool:
        """Return whether a layer applies rotary position embedding to its queries and keys."""
        return True

    def qkv(self, g: GraphBuilder, h: Rows, attention: str) -> list[Rows]:
        """Lay out the query, key and value heads of the module `attention`, before rope."""
        modules = self.heads.projections(attention)
        return self.heads.split(g.matmul(h, modules, bias=self.attention_bias))

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's MLP, which reads `h` and adds its output into `x`."""
        mlp = f"model.layers.{layer}.mlp"
        gated_mlp(g, h, mlp, self.intermediate_size, bias=self.mlp_bias, add_to=x)


def forward(
    c: Config,
    context: int | None,
    *,
    embedding_scale: float = 1.0,
    score_scale: float | None = None,
    attention_scale: float = 1.0,
    logit_scale: float = 1.0,
    has_sinks: bool = False,
) -> Graph:
    """Build the graph of Llama's forward pass, with any variations of a related architecture.

    `score_scale` multiplies the attention's scores, and `attention_scale` its output.
    """
    rope, (table, head) = c.rope(context), c.embedding_and_head()
    g = GraphBuilder(norm_epsilon=c.rms_norm_eps)
    x = g.embed(table, embedding_scale)
    angles = g.angles(rope.frequencies, rope.scale)
    for index in range(c.num_hidden_layers):
        layer = f"model.layers.{index}"
        attn = f"{layer}.self_attn"

        q, k, v = c.qkv(g, g.norm(x, f"{layer}.input_layernorm"), attn)
        if c.has_rope(index):
            g.rope(angles, q, k)
        sinks = f"{attn}.sinks" if has_sinks else None
        h = g.attention(q, g.store(k, v, c.window(index)), scale=score_scale, sinks=sinks)
        output = {f"{attn}.o_proj": x.width}
        g.matmul(h, output, bias=c.attention_bias, scale=attention_scale, add_to=x)

        c.add_mlp(g, g.norm(x, f"{layer}.post_attention_layernorm"), index, x)
    x = g.norm(x, "model.norm")
    if c.pooling:
        return g.pool(x, c.pooling, rope.longest_context, two_way=not c.is_causal)
    return g.logits(x, head, rope.longest_context, scale=logit_scale)
