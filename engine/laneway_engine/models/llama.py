"""Llama's forward pass is the base of several architectures. Names mirror the checkpoint's."""

from collections.abc import Callable
from typing import Literal

from laneway_engine.models.decoder import DecoderConfig
from laneway_engine.models.graph import Graph
from laneway_engine.models.rope import Positive, Rope, RopeScaling, scale_rope


class Config(DecoderConfig, kw_only=True):
    """This holds a Llama checkpoint's config.json, from which `forward` builds the graph.

    Missing fields take transformers' defaults. Mistral, Phi-3, Qwen and SmolLM3 subclass it.
    """

    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None

    def rope(self, context: int | None) -> Rope:
        """Return the rotary embedding for serving a `context`, which is as for `graph_for`."""
        scaling, longest = self.rope_scaling or self.rope_parameters, self.max_position_embeddings
        return scale_rope(
            self.heads.dim, self.rope_theta, scaling, longest=longest, context=context
        )


def forward(
    c: Config,
    context: int | None,
    *,
    window: Callable[[int], int | None] = lambda layer: None,
    has_rope: Callable[[int], bool] = lambda layer: True,
    qkv_bias: bool = False,
    qk_norm: bool = False,
) -> Graph:
    """Build the graph of Llama's forward pass, with any variations of a related architecture.

    `window` and `has_rope` take a layer's index. `qkv_bias` adds biases to queries, keys and
    values, and `qk_norm` adds an RMS norm of each query and key.
    """
    width, heads, rope = c.hidden_size, c.heads, c.rope(context)
    table, head = c.embedding_and_head()

    g = Graph(rope.longest_context, norm_epsilon=c.rms_norm_eps)
    x = g.embed(table)
    angles = g.angles(rope.frequencies, rope.scale)
    for index in range(c.num_hidden_layers):
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"

        h = g.norm(x, f"{layer}.input_layernorm")
        qkv = g.matmul(h, c.qkv_modules(attn), bias=c.attention_bias or qkv_bias)
        if qk_norm:
            g.norm_heads(qkv, heads, f"{attn}.q_norm", f"{attn}.k_norm")
        if has_rope(index):
            g.rope(qkv, angles, heads)
        h = g.attention(qkv, heads, window=window(index))
        g.matmul(h, {f"{attn}.o_proj": width}, bias=c.attention_bias, add_to=x)

        h = g.norm(x, f"{layer}.post_attention_layernorm")
        h = g.gated_silu(g.matmul(h, c.gate_up_modules(mlp), bias=c.mlp_bias))
        g.matmul(h, {f"{mlp}.down_proj": width}, bias=c.mlp_bias, add_to=x)
    g.logits(g.norm(x, "model.norm"), head)
    return g
