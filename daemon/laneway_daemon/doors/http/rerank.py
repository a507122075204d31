"""The rerank routes take the shape that Cohere, Jina and llama-server share, or else TEI's."""

import math
import secrets

from aiohttp import web
from msgspec import Struct

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Hits
from laneway_abi.protocol.records import Hit
from laneway_abi.protocol.requests import Rerank
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.translation.fields import (
    Json,
    convert_fields,
    read_fields,
    rename_error_fields,
)

_NEUTRAL_VALUES: dict[str, list[object]] = {
    "truncation_direction": ["Right", "right"],
    "rank_fields": [["text"]],
    "max_chunks_per_doc": [1],
}


class _Document(Struct):
    """This is a document that is given as an object."""

    text: str


class _Body(Struct):
    """This is the JSON body of a rerank request. TEI has `texts` and `return_text`."""

    model: str
    query: str
    documents: list[str | _Document] | None = None
    texts: list[str] | None = None
    top_n: int | None = None
    max_tokens_per_doc: int | None = None
    return_documents: bool = False
    return_text: bool = False
    raw_scores: bool = False
    truncate: bool | None = None


async def rerank(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer POST /v1/rerank with each document's score from 0 to 1, the best first.

    Cohere and Jina cut a pair that is too long, and TEI refuses it.
    """
    body = read_fields(await relay.read(request, "rerank"), _Body, (), _NEUTRAL_VALUES)
    if (is_tei := body.documents is None) == (body.texts is None):
        raise InvalidRequest.of_field("documents", "give the list once, as documents or texts")
    texts = body.texts or [d if isinstance(d, str) else d.text for d in body.documents or ()]
    fields = {
        "id": 0,
        "query": body.query,
        "documents": texts,
        "top_n": body.top_n,
        "max_document_tokens": body.max_tokens_per_doc,
        "model": body.model,
        "priority": relay.priority(sender, body.model),
        "truncate": not is_tei if body.truncate is None else body.truncate,
    }
    names = {"max_document_tokens": "max_tokens_per_doc"}
    with rename_error_fields(names | ({"documents": "texts"} if is_tei else {})):
        answer = await relay.call(sender, convert_fields(fields, Rerank), Hits)

    def describe(hit: Hit) -> Json:
        text = texts[hit.index] if body.return_documents or body.return_text else None
        score = hit.score if body.raw_scores else _sigmoid(hit.score)
        if is_tei:
            return {"index": hit.index, "score": score} | ({} if text is None else {"text": text})
        document = {} if text is None else {"document": {"text": text}}
        return {"index": hit.index, "relevance_score": score} | document

    results = list(map(describe, answer.hits))
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    whole = {"id": secrets.token_hex(12), "object": "list", "model": body.model, "usage": usage}
    # Voyage's API calls the results `data`, and programs such as Continue read that.
    return json_response(results if is_tei else whole | {"results": results, "data": results})


def _sigmoid(logit: float) -> float:
    """Return the probability that a logit stands for."""
    odds = math.exp(-abs(logit))
    return (1 if logit > 0 else odds) / (1 + odds)
