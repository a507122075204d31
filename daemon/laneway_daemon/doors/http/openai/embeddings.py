"""OpenAI's /v1/embeddings is translated into an `Embed` request."""

import base64
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Vectors
from laneway_abi.protocol.requests import Embed
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.openai.conventions import METADATA
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.translation.fields import (
    Json,
    convert_fields,
    read_fields,
    rename_error_fields,
)
from laneway_daemon.doors.http.translation.vectors import Vector, json_list


class _Body(Struct):
    """This is the JSON body of POST /v1/embeddings. The last two fields are Laneway's own."""

    model: str
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str | None = None


async def embeddings(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer POST /v1/embeddings with a unit vector for each text or list of token ids."""
    body = read_fields(await relay.read(request, "embedding"), _Body, METADATA)
    if body.input == []:
        raise InvalidRequest.of_field("input", "the list is empty; give at least one text")
    is_one = isinstance(body.input, str) or isinstance(body.input[0], int)
    fields = {
        "id": 0,
        "inputs": [body.input] if is_one else body.input,
        "model": body.model,
        "priority": relay.priority(sender, body.model),
        "truncate": body.truncate,
        "prompt": body.prompt_name,
        "dimensions": body.dimensions,
        "normalize": True,
    }
    with rename_error_fields({"inputs": "input", "prompt": "prompt_name"}):
        answer = await relay.call(sender, convert_fields(fields, Embed), Vectors)

    def describe(index: int, row: Vector) -> Json:
        as_text = body.encoding_format == "base64"
        values = base64.b64encode(row.tobytes()).decode() if as_text else row.tolist()
        return {"object": "embedding", "index": index, "embedding": values}

    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    data = await json_list(answer, describe)
    return json_response({"object": "list", "data": data, "model": body.model, "usage": usage})
