"""The decoder architectures have these config fields, tensor names and blocks in common."""

from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta, Struct, field

from laneway_abi.pooling import Pooling
from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import Activation
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.operations import Heads, Matrix, Rows
from laneway_engine.models.rope import MAX_SIZE

Size = Annotated[int, Meta(gt=0, le=MAX_SIZE)]
Count = Annotated[int, Meta(ge=0, le=MAX_SIZE)]  # 0 means that there is none
Experts = Annotated[int, Meta(gt=0, le=4096)]
LayerType = Literal["full_attention", "sliding_attention"]

POOLING_KEY = "laneway_pooling"  # under which the packer adds a `Pooling` to a config


class DecoderConfig(Struct, kw_only=True):
    """This holds the fields of a checkpoint's config.json that every architecture has.

    Each architecture subclasses it to add its own fields, with transformers' defaults, and
    `graph_for` decodes the JSON into that subclass.
    """

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    pooling: Pooling | None = field(name=POOLING_KEY, default=None)

    known_layer_types: ClassVar[tuple[str, ...]] = get_args(LayerType)

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise LoadError(
                f"config.json lists {len(self.layer_types)} layer_types "
                f"for {self.num_hidden_layers} layers"
            )
        for kind in self.layer_types or ():
            if kind not in self.known_layer_types:
                raise LoadError(f"config.json has the unknown layer type {kind[:80]!r}")

    @property
    def heads(self) -> Heads:
        """Return the attention heads' counts and size, deriving any that the config leaves out."""
        return Heads(
            self.num_attention_heads,
            self.num_key_value_heads or self.num_attention_heads,
            self.head_dim or self.hidden_size // self.num_attention_heads,
        )

    def has_sliding_window(self, layer: int, *, unless_listed: bool) -> bool:
        """Return whether a layer uses sliding-window attention.

        Newer configs list each layer's type. Older ones leave it to the architecture's rule, whose
        answer is `unless_listed`.
        """
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else unless_listed

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        """Return the embedding table and `lm_head`, which are one matrix if they are tied."""
        table, head = (
            Matrix(((name, self.vocab_size),), self.hidden_size, sensitive=True)
            for name in ("model.embed_tokens", "lm_head")
        )
        return table, table if self.tie_word_embeddings else head


def gated_mlp(
    g: GraphBuilder,
    x: Rows,
    module: str,
    inner: int,
    activation: Activation = Activation.SILU,
    *,
    bias: bool = False,
    scale: float = 1.0,
    add_to: Rows | None = None,
) -> Rows:
    """Lay out an MLP of `inner` hidden values, from `module`'s gate, up and down projections."""
    gate, up = g.project(x, {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}, bias=bias)
    down = {f"{module}.down_proj": x.width}
    return g.matmul(g.activate(activation, gate, up), down, bias=bias, scale=scale, add_to=add_to)
