"""A GGUF's metadata and tensors say whether it is an embedding model or a reranker."""

from typing import Any

import msgspec

from laneway_abi.pooling import Dense, Pooling, PoolingMode
from laneway_abi.protocol.records import ModelKind
from laneway_engine.checkpoint.gguf.container import GgufFile
from laneway_engine.checkpoint.gguf.header import quoted
from laneway_engine.contract import LoadError, Unsupported
from laneway_engine.models.decoder import POOLING_KEY

_ALWAYS_POOL = ("bert", "nomic-bert", "gemma-embedding")
_MODES: dict[int, PoolingMode] = {0: "mean", 1: "mean", 2: "cls", 3: "lasttoken"}
_RANKS = 4
DENSE_NAMES = {"dense.0": "dense_2", "dense.1": "dense_3"}  # Ollama keeps the names on the left


def _pooling_type(gguf: GgufFile) -> Any:
    """Return llama.cpp's number for how a GGUF pools, which is 0 if it does not say."""
    return gguf.metadata.get(f"{gguf.metadata.get('general.architecture')}.pooling_type", 0)


def read_gguf_kind(gguf: GgufFile) -> ModelKind:
    """Return which kind of request a GGUF takes, whether or not it can be run.

    A decoder that ranks, such as Qwen3-Reranker, counts as a chat model, for llama.cpp to run.
    """
    is_encoder = gguf.metadata.get("general.architecture") in _ALWAYS_POOL
    if _pooling_type(gguf) == _RANKS or "cls.output.weight" in gguf.tensors:
        return "rerank" if is_encoder else "chat"
    return "embedding" if is_encoder or _pooling_type(gguf) else "chat"


def pooling_fields(gguf: GgufFile, architecture: str) -> dict[str, Any]:
    """Return the config's field for a GGUF's pooling, if it pools.

    A GGUF does not say whether its vectors are normalised, and every server of them does that.
    """
    kind, number = read_gguf_kind(gguf), _pooling_type(gguf)
    if (number == _RANKS or kind == "rerank") and architecture != "bert":
        raise Unsupported(f"a reranker of the architecture {architecture} is not supported")
    if kind == "chat":
        return {}
    if kind == "rerank":
        if not gguf.tensors.keys() >= {"cls.weight", "cls.output.weight"}:
            raise LoadError(
                "this reranker lacks a layer of its classifier, which llama.cpp's converter drops "
                "from a BERT, so its scores would be wrong; serve its safetensors checkpoint"
            )
        pooling = Pooling(kind, "cls")
    elif not isinstance(number, int) or number not in _MODES:
        raise Unsupported(f"the pooling_type {quoted(number)} is not supported")
    else:
        names = (f"{name}.weight" for pair in DENSE_NAMES.items() for name in pair)
        tensors = [gguf.tensors[name] for name in names if name in gguf.tensors]
        dense = tuple(Dense(tensor.shape[0]) for tensor in tensors if tensor.shape)
        pooling = Pooling(kind, _MODES[number], dense, normalize=True)
    return {POOLING_KEY: msgspec.to_builtins(pooling)}
