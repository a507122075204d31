"""Qwen3.5 is a hybrid: three layers in four have a gated delta rule in place of attention."""

from typing import ClassVar

from laneway_engine.kernels.binding import Activation
from laneway_engine.models import llama
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Rows, Vector
from laneway_engine.models.rope import Rope, RopeScaling, Share, scale_rope, turned_dimensions


class Config(llama.Config, kw_only=True):
    """This holds the config.json of Qwen3.5's text model, from which `forward` builds the graph."""

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    partial_rotary_factor: Share = 0.25
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    # Laneway's own, for a GGUF. Its order of heads runs through quantised blocks, so it must stay.
    value_heads_are_tiled: bool = False

    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")

    def rope(self, context: int | None) -> Rope:
        """Return the rotary embedding. For text, its three kinds of position are all the same."""
        s = self.rope_scaling or self.rope_parameters or RopeScaling()
        dimensions = turned_dimensions(self.heads.dim, s, self.partial_rotary_factor)
        longest = self.max_position_embeddings
        return scale_rope(dimensions, self.rope_theta, s, longest=longest, context=context)

    def attends(self, layer: int) -> bool:
        """Return whether a layer has attention, and not the delta rule."""
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Qwen3.5's forward pass."""
    rope, (table, head) = c.rope(context), c.embedding_and_head()
    g = GraphBuilder(norm_epsilon=c.rms_norm_eps, norm_offset=1.0)
    x = g.embed(table)
    angles = g.angles(rope.frequencies, rope.scale)
    for index in range(c.num_hidden_layers):
        layer = f"model.layers.{index}"
        h = g.norm(x, f"{layer}.input_layernorm")
        if c.attends(index):
            _add_gated_attention(c, g, h, f"{layer}.self_attn", angles, x)
        else:
            _add_delta_rule(c, g, h, f"{layer}.linear_attn", x)
        c.add_mlp(g, g.norm(x, f"{layer}.post_attention_layernorm"), index, x)
    return g.logits(g.norm(x, "model.norm"), head, rope.longest_context)


def _add_gated_attention(
    c: Config, g: GraphBuilder, h: Rows, attn: str, angles: Rows, x: Rows
) -> None:
    """Lay out attention whose query projection also gives a gate for each head's output."""
    dim, modules = c.heads.dim, c.heads.projections(attn)
    modules[f"{attn}.q_proj"] *= 2
    q, k, v = g.project(h, modules, bias=c.attention_bias)
    q, gate = q.in_pieces(2 * dim).halves()
    q, k = g.norm(q, f"{attn}.q_norm"), g.norm(k.in_pieces(dim), f"{attn}.k_norm")
    g.rope(angles, q, k)
    h = g.activate(Activation.SIGMOID, gate, g.attention(q, g.store(k, v.in_pieces(dim))))
    g.matmul(h, {f"{attn}.o_proj": x.width}, bias=c.attention_bias, add_to=x)


def _add_delta_rule(c: Config, g: GraphBuilder, h: Rows, module: str, x: Rows) -> None:
    """Lay out the gated delta rule, behind its convolution."""
    key_dim, dim, heads = c.linear_key_head_dim, c.linear_value_head_dim, c.linear_num_value_heads
    keys, values = c.linear_num_key_heads * key_dim, heads * dim
    widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    h = g.matmul(h, {f"{module}.in_proj_{name}": width for name, width in widths.items()})
    qkv, z, gates = h.split(widths["qkv"], values, 2 * heads)
    qkv = g.convolve(qkv, f"{module}.conv1d", c.linear_conv_kernel_dim)
    q, k, v = g.activate(Activation.SILU, qkv).split(keys, keys, values)
    q, k, v = q.in_pieces(key_dim), k.in_pieces(key_dim), v.in_pieces(dim)
    h = g.delta_rule(q, k, v, gates, module, tiled=c.value_heads_are_tiled)
    h = g.norm(h, Vector(f"{module}.norm.weight", (dim,)))  # the one norm without an offset
    h = g.activate(Activation.SILU, z.in_pieces(dim), h)
    g.matmul(h, {f"{module}.out_proj": x.width}, add_to=x)
