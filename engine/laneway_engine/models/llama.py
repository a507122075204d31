"""The Llama architecture. Names mirror the checkpoint's."""

from typing import Annotated, Literal

from msgspec import Meta

from laneway_engine.models.graph import Graph, Heads, Matrix
from laneway_engine.models.rope import RopeConfig

Size = Annotated[int, Meta(gt=0, le=2**24)]


class Config(RopeConfig, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


def forward(c: Config) -> Graph:
    width, inner = c.hidden_size, c.intermediate_size
    heads = Heads(
        c.num_attention_heads,
        c.num_key_value_heads or c.num_attention_heads,
        c.head_dim or width // c.num_attention_heads,
    )
    q, kv = heads.queries * heads.dim, heads.kv * heads.dim
    table = Matrix((("model.embed_tokens", c.vocab_size),), width, sensitive=True)
    head = Matrix((("lm_head", c.vocab_size),), width, sensitive=True)

    g = Graph(c.max_position_embeddings)
    x = g.embed(table)
    angles = g.angles(c.frequencies(heads.dim))
    for index in range(c.num_hidden_layers):
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"

        h = g.norm(x, f"{layer}.input_layernorm", c.rms_norm_eps)
        projections = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        qkv = g.matmul(h, projections, bias=c.attention_bias)
        g.rope(qkv, angles, heads)
        h = g.attention(qkv, heads)
        g.matmul(h, {f"{attn}.o_proj": width}, bias=c.attention_bias, add_to=x)

        h = g.norm(x, f"{layer}.post_attention_layernorm", c.rms_norm_eps)
        h = g.matmul(h, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, bias=c.mlp_bias)
        g.matmul(g.gated_silu(h), {f"{mlp}.down_proj": width}, bias=c.mlp_bias, add_to=x)
    g.logits(g.norm(x, "model.norm", c.rms_norm_eps), table if c.tie_word_embeddings else head)
    return g
