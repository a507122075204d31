"""Gemma 4's text model has two shapes of attention, and its late layers reuse earlier ones' KV.

The small models add an embedding for each layer, and the sparse one has experts beside each MLP.
"""

from typing import Literal

from msgspec import Struct

from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import Activation
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Count, DecoderConfig, Experts, LayerType, Size, gated_mlp
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Heads, KVLayer, Matrix, Rows, Vector
from laneway_engine.models.rope import Positive, Rope, RopeScaling, scale_rope

_ROPES: dict[LayerType, RopeScaling] = {
    "sliding_attention": RopeScaling(rope_theta=1e4),
    "full_attention": RopeScaling("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


class LayerConfig(Struct, forbid_unknown_fields=True):
    """This holds the fields that one layer overrides."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Config(DecoderConfig, kw_only=True):
    """This holds the config.json of Gemma 4's text model, from which `forward` builds the graph."""

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal["vision"] | None = None
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    sliding_window: Size = 512
    rope_parameters: dict[LayerType, RopeScaling] | None = None
    final_logit_softcapping: Positive | None = None
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Count | None = 256
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: Experts | None = None
    moe_intermediate_size: Size | None = None
    per_layer_config: dict[str, LayerConfig] | None = None  # by the layer's index
    # The first configs have these in place of `per_layer_config`.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None

    def layer_type(self, layer: int) -> LayerType:
        """Return a layer's kind of attention. The last layer never has a window."""
        slides = self.has_sliding_window(layer, unless_listed=(layer + 1) % 6 > 0)
        is_last = layer == self.num_hidden_layers - 1
        return "sliding_attention" if slides and not is_last else "full_attention"

    def layer_heads(self, layer: int) -> Heads:
        """Return the shape of a layer's attention."""
        own, usual = LayerConfig(), self.heads
        if self.per_layer_config is not None:  # whose keys may have leading zeros
            listed = {key.lstrip("0"): value for key, value in self.per_layer_config.items()}
            own = listed.get(str(layer).lstrip("0"), own)
        elif self.layer_type(layer) == "full_attention":
            kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerConfig(self.global_head_dim, kv)
        return Heads(usual.queries, own.num_key_value_heads or usual.kv, own.head_dim or usual.dim)

    def rope(self, kind: LayerType, dim: int, context: int | None) -> Rope:
        """Return the rotary embedding for heads of size `dim` in one kind of layer."""
        scaling = (self.rope_parameters or _ROPES).get(kind)
        return scale_rope(dim, 1e4, scaling, longest=self.max_position_embeddings, context=context)


class UnifiedConfig(Config, kw_only=True):
    """This holds the config.json of Gemma 4 12B's text model, which has some other defaults."""

    max_position_embeddings: Size = 262144
    sliding_window: Size = 1024
    hidden_size_per_layer_input: Count | None = None


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of Gemma 4's forward pass."""
    width, (table, head) = c.hidden_size, c.embedding_and_head()
    layers = [(c.layer_type(i), c.layer_heads(i)) for i in range(c.num_hidden_layers)]
    g = GraphBuilder(norm_epsilon=c.rms_norm_eps)
    x = g.embed(table, scale=width**0.5)
    layer_inputs = _embed_for_each_layer(c, g, x)
    ropes = {
        (kind, heads): c.rope(kind, heads.dim, context) for kind, heads in dict.fromkeys(layers)
    }
    angles = {shape: g.angles(rope.frequencies, rope.scale) for shape, rope in ropes.items()}
    latest: dict[tuple[LayerType, Heads], KVLayer] = {}
    for index, shape in enumerate(layers):
        layer, (kind, heads) = f"model.layers.{index}", shape
        attn, slides = f"{layer}.self_attn", kind == "sliding_attention"
        reuses_kv = index >= len(layers) - c.num_kv_shared_layers

        letters = "q" if reuses_kv else "qk" if c.attention_k_eq_v and not slides else "qkv"
        h = g.norm(x, f"{layer}.input_layernorm")
        parts = g.project(h, heads.projections(attn, letters), bias=c.attention_bias)
        q, *kv = (part.in_pieces(heads.dim) for part in parts)
        g.rope(angles[shape], q := g.norm(q, f"{attn}.q_norm"))
        if kv:
            g.rope(angles[shape], k := g.norm(kv[0], f"{attn}.k_norm"))
            latest[shape] = g.store(k, g.norm(kv[-1], None), c.sliding_window if slides else None)
        elif shape not in latest:
            raise LoadError(f"layer {index} reuses keys and values that no earlier layer stores")
        h = g.attention(q, latest[shape], scale=1.0)
        h = g.matmul(h, {f"{attn}.o_proj": width}, bias=c.attention_bias)
        g.norm(h, f"{layer}.post_attention_layernorm", add_to=x)

        inner = c.intermediate_size * (2 if c.use_double_wide_mlp and reuses_kv else 1)
        h = g.norm(x, f"{layer}.pre_feedforward_layernorm")
        h = gated_mlp(g, h, f"{layer}.mlp", inner, Activation.GELU)
        if c.enable_moe_block:
            h = g.norm(h, f"{layer}.post_feedforward_layernorm_1")
            g.norm(_mix_experts(c, g, x, layer), f"{layer}.post_feedforward_layernorm_2", add_to=h)
        g.norm(h, f"{layer}.post_feedforward_layernorm", add_to=x)

        if layer_inputs:
            h = g.matmul(x, {f"{layer}.per_layer_input_gate": layer_inputs[index].width})
            h = g.activate(Activation.GELU, h, layer_inputs[index])
            h = g.matmul(h, {f"{layer}.per_layer_projection": width})
            g.norm(h, f"{layer}.post_per_layer_input_norm", add_to=x)
        g.scale(x, f"{layer}.layer_scalar")
    longest = ropes[layers[-1]].longest_context
    return g.logits(g.norm(x, "model.norm"), head, longest, cap=c.final_logit_softcapping)


def _embed_for_each_layer(c: Config, g: GraphBuilder, x: Rows) -> list[Rows]:
    """Lay out each layer's own input, if the model has those, from a second table and from `x`."""
    if not (size := c.hidden_size_per_layer_input):
        return []
    if (tokens := c.vocab_size_per_layer_input) < c.vocab_size:
        raise LoadError(f"only {tokens} of {c.vocab_size} tokens have embeddings for each layer")
    total = c.num_hidden_layers * size
    table = Matrix((("model.embed_tokens_per_layer", tokens),), total, sensitive=True)
    inputs = g.embed(table, scale=(size / 2) ** 0.5)
    h = g.matmul(x, {"model.per_layer_model_projection": total}, scale=x.width**-0.5)
    g.norm(h.in_pieces(size), "model.per_layer_projection_norm", scale=2**-0.5, add_to=inputs)
    return inputs.split(*[size] * c.num_hidden_layers)


def _mix_experts(c: Config, g: GraphBuilder, x: Rows, layer: str) -> Rows:
    """Lay out a layer's experts, and return their output."""
    if not (c.num_experts and c.top_k_experts and (inner := c.moe_intermediate_size)):
        raise LoadError("config.json enables experts, but lacks their number or size")
    h = g.norm(x, Vector(f"{layer}.router.scale", (x.width,)), scale=x.width**-0.5)
    return g.mix_experts(
        g.norm(x, f"{layer}.pre_feedforward_layernorm_2"),
        g.scores(h, f"{layer}.router.proj", c.num_experts),
        c.top_k_experts,
        lambda rows: gated_mlp(g, rows, f"{layer}.experts", inner, Activation.GELU),
        expert_scales=f"{layer}.router.per_expert_scale",
    )
