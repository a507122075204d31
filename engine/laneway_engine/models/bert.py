"""BERT is an encoder with learned positions and a norm after each block, as XLM-RoBERTa is."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from laneway_abi.pooling import Pooling
from laneway_engine.contract import LoadError
from laneway_engine.kernels.binding import Activation, Lookup
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import POOLING_KEY, Count, Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Heads, Matrix, Rows

Layers = Annotated[int, Meta(gt=0, le=1024)]


class EncoderConfig(Struct, kw_only=True):
    """This holds the fields of config.json that every encoder has, and lays out what they share."""

    vocab_size: Size
    type_vocab_size: Size = 2
    pooling: Pooling = field(name=POOLING_KEY, default_factory=Pooling)

    classifier: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")

    def embed(self, g: GraphBuilder, width: int) -> Rows:
        """Lay out the sum of each token's embedding and that of its text in a pair."""
        words = (("embeddings.word_embeddings", self.vocab_size),)
        x = g.embed(Matrix(words, width, sensitive=True))
        texts = (("embeddings.token_type_embeddings", self.type_vocab_size),)
        lookup = Lookup.TEXT if self.type_vocab_size > 1 else Lookup.NONE
        g.add_embedding(x, Matrix(texts, width, sensitive=True, exact=True), lookup)
        return x

    def finish(self, g: GraphBuilder, x: Rows, context: int) -> Graph:
        """Lay out the pooling of `x`, and a reranker's two layers that turn it into one logit."""
        inner, outer = self.classifier

        def classify(row: Rows) -> Rows:
            hidden = g.tanh(g.scores(row, inner, row.width, bias=True))
            return g.scores(hidden, outer, 1, bias=True)

        reranks = self.pooling.kind == "rerank"
        return g.pool(
            x, self.pooling, context, two_way=True, classify=classify if reranks else None
        )


class Config(EncoderConfig, kw_only=True):
    """This holds a BERT config.json. Missing fields take transformers' defaults."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def first_position(self) -> int:
        """Return the row of the table of positions that an input's first token takes."""
        return 0


class RobertaConfig(Config, kw_only=True):
    """This holds a RoBERTa or XLM-RoBERTa config.json. Its positions start after the padding's."""

    pad_token_id: Count = 1

    classifier: ClassVar[tuple[str, str]] = ("classifier.dense", "classifier.out_proj")

    @property
    def first_position(self) -> int:
        """Return the row of the table of positions that an input's first token takes."""
        return self.pad_token_id + 1


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of BERT's forward pass."""
    width, count = c.hidden_size, c.num_attention_heads
    if (longest := c.max_position_embeddings - c.first_position) < 1 or width % count:
        raise LoadError("the config's positions, heads and hidden_size do not fit together")
    heads = Heads(count, count, width // count)
    gelu = Activation.EXACT_GELU if c.hidden_act == "gelu" else Activation.GELU

    g = GraphBuilder(norm_epsilon=c.layer_norm_eps)
    x = c.embed(g, width)
    rows = (("embeddings.position_embeddings", c.max_position_embeddings),)
    positions = Matrix(rows, width, sensitive=True, exact=True)
    g.add_embedding(x, positions, Lookup.POSITION, c.first_position)
    x = g.layer_norm(x, "embeddings.LayerNorm")
    for index in range(c.num_hidden_layers):
        layer = f"encoder.layer.{index}"
        attn = f"{layer}.attention"

        projections = {f"{attn}.self.{name}": width for name in ("query", "key", "value")}
        q, k, v = heads.split(g.matmul(x, projections, bias=True))
        h = g.attention(q, g.store(k, v))
        g.matmul(h, {f"{attn}.output.dense": width}, bias=True, add_to=x)
        x = g.layer_norm(x, f"{attn}.output.LayerNorm")

        h = g.matmul(x, {f"{layer}.intermediate.dense": c.intermediate_size}, bias=True)
        g.matmul(g.activate(gelu, h), {f"{layer}.output.dense": width}, bias=True, add_to=x)
        x = g.layer_norm(x, f"{layer}.output.LayerNorm")
    return c.finish(g, x, longest)
