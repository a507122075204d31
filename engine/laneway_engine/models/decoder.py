"""The decoder architectures have these config fields and tensor names in common."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from laneway_engine.contract import LoadError
from laneway_engine.models.graph import Heads, Matrix
from laneway_engine.models.rope import MAX_SIZE

Size = Annotated[int, Meta(gt=0, le=MAX_SIZE)]
LayerType = Literal["full_attention", "sliding_attention"]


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
    layer_types: list[LayerType] | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise LoadError(
                f"config.json lists {len(self.layer_types)} layer_types "
                f"for {self.num_hidden_layers} layers"
            )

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

    def embedding_and_head(self, prefix: str = "") -> tuple[Matrix, Matrix]:
        """Return the embedding table and `lm_head`, which are one matrix if they are tied."""
        table, head = (
            Matrix(((prefix + name, self.vocab_size),), self.hidden_size, sensitive=True)
            for name in ("model.embed_tokens", "lm_head")
        )
        return table, table if self.tie_word_embeddings else head

    def qkv_modules(self, attention: str) -> dict[str, int]:
        """Return the names and output widths of a layer's query, key and value projections."""
        heads = self.heads
        counts = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
        return {f"{attention}.{name}_proj": count * heads.dim for name, count in counts.items()}

    def gate_up_modules(self, mlp: str) -> dict[str, int]:
        """Return the names and output widths of an MLP's gate and up projections."""
        return {f"{mlp}.{name}_proj": self.intermediate_size for name in ("gate", "up")}
