"""Gemma 3's text model has a sliding window in most layers, with a separate rope for those."""

from typing import Annotated, Literal

from msgspec import Meta

from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import Activation
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import DecoderConfig, LayerType, Size, gated_mlp
from laneway_engine.models.graph import Graph
from laneway_engine.models.rope import Positive, RopeScaling, scale_rope


class Config(DecoderConfig, kw_only=True):
    """This holds the config.json of Gemma 3's text model, from which `forward` builds the graph.

    Missing fields take transformers' defaults. Soft-capping is refused. Attention is two-way in
    EmbeddingGemma.
    """

    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size = 4096
    sliding_window_pattern: Annotated[int, Meta(gt=0)] = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    rope_scaling: RopeScaling | None = None
    rope_parameters: dict[LayerType, RopeScaling] | None = None
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Gemma 3's forward pass."""
    width, heads, ropes = c.hidden_size, c.heads, c.rope_parameters or {}
    table, head = c.embedding_and_head()
    near_rope, far_rope = (
        scale_rope(heads.dim, theta, scaling, longest=c.max_position_embeddings, context=context)
        for theta, scaling in (
            (c.rope_local_base_freq, ropes.get("sliding_attention")),
            (c.rope_theta, c.rope_scaling or ropes.get("full_attention")),
        )
    )

    g = GraphBuilder(norm_epsilon=c.rms_norm_eps, norm_offset=1.0)
    x = g.embed(table, scale=width**0.5)
    near, far = (g.angles(rope.frequencies, rope.scale) for rope in (near_rope, far_rope))
    for index in range(c.num_hidden_layers):
        layer = f"model.layers.{index}"
        attn = f"{layer}.self_attn"
        slides = c.has_sliding_window(
            index, unless_listed=(index + 1) % c.sliding_window_pattern > 0
        )

        h = g.norm(x, f"{layer}.input_layernorm")
        q, k, v = heads.split(g.matmul(h, heads.projections(attn), bias=c.attention_bias))
        q, k = g.norm(q, f"{attn}.q_norm"), g.norm(k, f"{attn}.k_norm")
        g.rope(near if slides else far, q, k)
        cache = g.store(k, v, c.sliding_window if slides else None)
        h = g.attention(q, cache, scale=c.query_pre_attn_scalar**-0.5)
        h = g.matmul(h, {f"{attn}.o_proj": width}, bias=c.attention_bias)
        g.norm(h, f"{layer}.post_attention_layernorm", add_to=x)

        h = g.norm(x, f"{layer}.pre_feedforward_layernorm")
        h = gated_mlp(g, h, f"{layer}.mlp", c.intermediate_size, Activation.GELU)
        g.norm(h, f"{layer}.post_feedforward_layernorm", add_to=x)
    x, longest = g.norm(x, "model.norm"), far_rope.longest_context
    if c.pooling:
        return g.pool(x, c.pooling, longest, two_way=bool(c.use_bidirectional_attention))
    if c.use_bidirectional_attention:
        raise LoadError(
            "use_bidirectional_attention is for an embedding model, and this checkpoint has no "
            "modules.json that says how to pool"
        )
    return g.logits(x, head, longest)
