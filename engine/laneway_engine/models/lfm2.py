"""LFM2 is a hybrid, with a short gated convolution in place of attention in most layers."""

from typing import ClassVar, Literal

from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import Activation
from laneway_engine.models import llama
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.rope import MAX_SIZE, Positive


class Config(llama.Config, kw_only=True):
    """This holds an LFM2 config.json, from which `forward` builds the graph."""

    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128000
    tie_word_embeddings: bool = True
    rope_theta: Positive = 1e6
    norm_eps: float = 1e-5
    conv_L_cache: Size = 3
    conv_bias: Literal[False] = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    # The first configs have these in place of three of the fields above.
    block_ff_dim: Size | None = None
    tie_embedding: bool | None = None
    full_attn_idxs: list[int] | None = None

    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "conv")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding
        if not 0 < self.mlp_width <= MAX_SIZE:
            raise LoadError(f"config.json gives each MLP {self.mlp_width} hidden values")

    def attends(self, layer: int) -> bool:
        """Return whether a layer has attention, and not a convolution."""
        if self.layer_types:
            return self.layer_types[layer] != "conv"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    @property
    def mlp_width(self) -> int:
        """Return the number of an MLP's hidden values, which the config may state indirectly."""
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        if self.block_ffn_dim_multiplier is None:
            return 2 * width // 3
        multiple = self.block_multiple_of
        return -(-int(self.block_ffn_dim_multiplier * (2 * width // 3)) // multiple) * multiple


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of LFM2's forward pass."""
    width, rope, (table, head) = c.hidden_size, c.rope(context), c.embedding_and_head()
    g = GraphBuilder(norm_epsilon=c.norm_eps)
    x = g.embed(table)
    angles = g.angles(rope.frequencies, rope.scale)
    for index in range(c.num_hidden_layers):
        layer = f"model.layers.{index}"
        attn, conv, mlp = f"{layer}.self_attn", f"{layer}.conv", f"{layer}.feed_forward"

        h = g.norm(x, f"{layer}.operator_norm")
        if c.attends(index):
            q, k, v = c.qkv(g, h, attn)
            q, k = g.norm(q, f"{attn}.q_layernorm"), g.norm(k, f"{attn}.k_layernorm")
            g.rope(angles, q, k)
            g.matmul(g.attention(q, g.store(k, v)), {f"{attn}.out_proj": width}, add_to=x)
        else:
            gate_in, gate_out, h = g.matmul(h, {f"{conv}.in_proj": 3 * width}).split(*[width] * 3)
            h = g.convolve(g.activate(Activation.NONE, gate_in, h), f"{conv}.conv", c.conv_L_cache)
            h = g.activate(Activation.NONE, gate_out, h)
            g.matmul(h, {f"{conv}.out_proj": width}, add_to=x)

        h = g.norm(x, f"{layer}.ffn_norm")
        gate, up = g.project(h, {f"{mlp}.w1": c.mlp_width, f"{mlp}.w3": c.mlp_width})
        g.matmul(g.activate(Activation.SILU, gate, up), {f"{mlp}.w2": width}, add_to=x)
    return g.logits(g.norm(x, "model.embedding_norm"), head, rope.longest_context)
