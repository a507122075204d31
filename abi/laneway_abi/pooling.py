"""An embedding model or a reranker pools an input's tokens into one row, as this record says."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from laneway_abi.protocol.records import ModelKind

PoolingMode = Literal["lasttoken", "cls", "mean", "max"]  # as sentence-transformers names them
_Size = Annotated[int, Meta(gt=0, le=2**24)]


class Dense(Struct, frozen=True):
    """This is a linear layer that follows the pooling. Its tensors are named dense.0, dense.1..."""

    outputs: _Size
    bias: bool = False
    tanh: bool = False


class Pooling(Struct, frozen=True):
    """This record says how a model turns an input into a vector, or a pair of texts into a score.

    The packer reads it from a checkpoint's sentence-transformers files, or from a GGUF's metadata.
    """

    kind: ModelKind = "embedding"
    mode: PoolingMode = "mean"
    dense: tuple[Dense, ...] = ()
    max_length: _Size | None = None  # in tokens, if less than the model has positions for
    normalize: bool = False
    lower_case: bool = False  # of the text, before the tokenizer sees it
    prompts: dict[str, str] = {}  # by name; one is put before a text only if a request asks
    pools_prompt: bool = True  # or a prompt's tokens are left out of the pooling
