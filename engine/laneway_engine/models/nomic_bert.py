"""nomic-bert is BERT with rope in place of learned positions, a gated MLP, and no biases."""

from typing import Literal

from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import Activation
from laneway_engine.models.bert import EncoderConfig, Layers
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Heads
from laneway_engine.models.rope import Positive, RopeScaling, scale_rope


class Config(EncoderConfig, kw_only=True):
    """This holds a nomic-bert config.json, which has transformers' fields or else Nomic's own.

    Nomic's fields for the variants that no published embedder uses must have their usual values.
    """

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 2048
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["silu"] = "silu"
    rope_parameters: RopeScaling | None = None

    n_embd: Size | None = None
    n_inner: Size | None = None
    n_layer: Layers | None = None
    n_head: Size | None = None
    n_positions: Size | None = None
    max_trained_positions: Size = 2048
    layer_norm_epsilon: float | None = None
    rotary_emb_base: Positive = 1000.0
    rotary_scaling_factor: float | None = None
    activation_function: Literal["swiglu"] = "swiglu"
    prenorm: Literal[False] = False
    qkv_proj_bias: Literal[False] = False
    rotary_emb_interleaved: Literal[False] = False


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of nomic-bert's forward pass."""
    width, count = c.n_embd or c.hidden_size, c.n_head or c.num_attention_heads
    inner = c.n_inner or c.intermediate_size
    if width % count:
        raise LoadError(f"{count} attention heads cannot share a hidden size of {width}")
    heads, longest = Heads(count, count, width // count), c.n_positions or c.max_position_embeddings
    scaling = c.rope_parameters
    if c.rotary_scaling_factor or (scaling and scaling.kind == "dynamic"):
        # Dynamic scaling changes nothing within the trained length, so the context stops there.
        longest = min(longest, c.max_trained_positions, c.max_position_embeddings)
        scaling = scaling and RopeScaling(rope_theta=scaling.rope_theta)
    rope = scale_rope(heads.dim, c.rotary_emb_base, scaling, longest=longest, context=context)

    g = GraphBuilder(norm_epsilon=c.layer_norm_epsilon or c.layer_norm_eps)
    x = g.layer_norm(c.embed(g, width), "emb_ln")
    angles = g.angles(rope.frequencies, rope.scale)
    for index in range(c.n_layer or c.num_hidden_layers):
        layer = f"encoder.layers.{index}"

        q, k, v = heads.split(g.matmul(x, {f"{layer}.attn.Wqkv": 3 * width}))
        g.rope(angles, q, k)
        g.matmul(g.attention(q, g.store(k, v)), {f"{layer}.attn.out_proj": width}, add_to=x)
        x = g.layer_norm(x, f"{layer}.norm1")

        up, gate = g.project(x, {f"{layer}.mlp.fc11": inner, f"{layer}.mlp.fc12": inner})
        g.matmul(g.activate(Activation.SILU, gate, up), {f"{layer}.mlp.fc2": width}, add_to=x)
        x = g.layer_norm(x, f"{layer}.norm2")
    return c.finish(g, x, rope.longest_context)
