"""Gemma 3's text model has a sliding window in most layers, with a separate rope for those."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from laneway_engine.models.decoder import DecoderConfig, LayerType, Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.rope import Positive, RopeScaling, scale_rope


class Config(DecoderConfig, kw_only=True):
    """This holds the config.json of Gemma 3's text model, from which `forward` builds the graph.

    Missing fields take transformers' defaults. Soft-capping and bidirectional attention are
    refused.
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
    use_bidirectional_attention: Literal[False] | None = None


class VisionConfig(Struct):
    """This holds a multimodal Gemma 3's config.json, of which only `text_config` is read.

    The larger checkpoints have this form. Their image encoder is ignored.
    """

    text_config: Config


def forward_text_only(c: VisionConfig, context: int | None) -> Graph:
    """Build the graph of the text model inside a multimodal Gemma 3 checkpoint."""
    return forward(c.text_config, context, "language_model.")


def forward(c: Config, context: int | None, prefix: str = "") -> Graph:
    """Build the graph of Gemma 3's forward pass. Every tensor's name starts with `prefix`."""
    width, heads, ropes = c.hidden_size, c.heads, c.rope_parameters or {}
    table, head = c.embedding_and_head(prefix)
    near_rope, far_rope = (
        scale_rope(heads.dim, theta, scaling, longest=c.max_position_embeddings, context=context)
        for theta, scaling in (
            (c.rope_local_base_freq, ropes.get("sliding_attention")),
            (c.rope_theta, c.rope_scaling or ropes.get("full_attention")),
        )
    )

    g = Graph(far_rope.longest_context, norm_epsilon=c.rms_norm_eps, norm_offset=1.0)
    x = g.embed(table, scale=width**0.5)
    near, far = (g.angles(rope.frequencies, rope.scale) for rope in (near_rope, far_rope))
    for index in range(c.num_hidden_layers):
        layer = f"{prefix}model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        slides = c.has_sliding_window(
            index, unless_listed=(index + 1) % c.sliding_window_pattern > 0
        )

        qkv = g.matmul(
            g.norm(x, f"{layer}.input_layernorm"), c.qkv_modules(attn), bias=c.attention_bias
        )
        g.norm_heads(qkv, heads, f"{attn}.q_norm", f"{attn}.k_norm")
        g.rope(qkv, near if slides else far, heads)
        window = c.sliding_window if slides else None
        h = g.attention(qkv, heads, window=window, scale=c.query_pre_attn_scalar**-0.5)
        h = g.matmul(h, {f"{attn}.o_proj": width}, bias=c.attention_bias)
        g.norm(h, f"{layer}.post_attention_layernorm", add_to=x)

        h = g.matmul(g.norm(x, f"{layer}.pre_feedforward_layernorm"), c.gate_up_modules(mlp))
        h = g.matmul(g.gated_gelu(h), {f"{mlp}.down_proj": width})
        g.norm(h, f"{layer}.post_feedforward_layernorm", add_to=x)
    g.logits(g.norm(x, f"{prefix}model.norm"), head)
    return g
