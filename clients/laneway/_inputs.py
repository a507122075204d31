"""A list to embed or to rerank may be of any length, so it is sent as several requests."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from laneway._requests import Prompt, build_request
from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Hits, Vectors
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_abi.protocol.records import Hit
from laneway_abi.protocol.requests import MAX_INPUTS, Embed, Rerank

if TYPE_CHECKING:  # a program that only chats does not wait for NumPy
    import numpy as np
    from numpy.typing import NDArray

FloatArray: TypeAlias = "NDArray[np.float32]"

_BATCH_SIZE = REQUEST_LIMIT_BYTES // 8  # in characters or tokens, which take at most five bytes


def embed_requests(texts: Iterable[Prompt], **fields: object) -> list[Embed]:
    """Return the requests that embed `texts`. There is one even for no texts."""
    return [
        build_request(Embed, None, inputs=batch, first_index=first, **fields)
        for first, batch in _batches("texts", texts)
    ]


def rerank_requests(documents: Iterable[str], **fields: object) -> list[Rerank]:
    """Return the requests that score `documents`. There is one even for no documents."""
    return [
        build_request(Rerank, None, documents=batch, first_index=first, **fields)
        for first, batch in _batches("documents", documents)
    ]


def join_vectors(answers: list[Vectors]) -> FloatArray:
    """Return the vectors of all the answers as one array, with a row for each."""
    import numpy as np

    values = np.concatenate([np.frombuffer(answer.values, "<f4") for answer in answers])
    return values.reshape(-1, answers[0].width)


def join_hits(answers: list[Hits], top_n: int | None) -> list[Hit]:
    """Return the `top_n` best hits of all the answers, the best first."""
    hits = (hit for answer in answers for hit in answer.hits)
    return sorted(hits, key=lambda hit: -hit.score)[:top_n]


def _batches(name: str, inputs: Iterable[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Yield lists of inputs that each fit one request, with the index of each list's first."""
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise InvalidRequest.of_field(name, f"give a list, not a {type(inputs).__name__}")
    batch: list[Any] = []
    first = size = 0
    for given in inputs:
        length = len(given) if hasattr(given, "__len__") else 0  # a wrong type is refused later
        if batch and (len(batch) == MAX_INPUTS or size + length > _BATCH_SIZE):
            yield first, batch
            first, size, batch = first + len(batch), 0, []
        batch.append(given)
        size += length
    yield first, batch
