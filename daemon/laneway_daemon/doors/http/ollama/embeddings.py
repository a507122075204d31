"""Ollama's /api/embed and its older /api/embeddings are translated into `Embed` requests."""

import time

import numpy as np
from aiohttp import web
from msgspec import Struct

from laneway_abi.protocol.answers import Vectors
from laneway_abi.protocol.requests import Embed
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.ollama.keep_alive import read_keep_alive
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.translation.fields import (
    Json,
    convert_fields,
    read_fields,
    rename_error_fields,
)
from laneway_daemon.doors.http.translation.vectors import json_list

_ACCEPTED = {"options"}  # they are for loading and sampling


class _Body(Struct):
    """This is the JSON body of POST /api/embed. `prompt_name` is Laneway's own."""

    model: str
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int = 0  # for all of them
    prompt_name: str | None = None
    keep_alive: float | str | None = None


class _OlderBody(Struct):
    """This is the JSON body of POST /api/embeddings."""

    model: str
    prompt: str = ""
    keep_alive: float | str | None = None


async def embed(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer POST /api/embed with unit vectors, or only load the model if there is no input."""
    began_ns = time.monotonic_ns()
    body = read_fields(await relay.read(request, "embedding"), _Body, _ACCEPTED)
    fields: Json = {"truncate": body.truncate, "normalize": True, "prompt": body.prompt_name}
    fields |= {
        "dimensions": body.dimensions or None,
        "keep_alive": read_keep_alive(body.keep_alive),
    }
    with rename_error_fields({"inputs": "input", "prompt": "prompt_name"}):
        answer = await _call(relay, sender, body.model, body.input, fields)
    return json_response(
        {
            "model": body.model,
            "embeddings": await json_list(answer, lambda _, row: row.tolist()),
            "total_duration": time.monotonic_ns() - began_ns,
            "load_duration": 0,
            "prompt_eval_count": answer.prompt_tokens,
        }
    )


async def embeddings(relay: Relay, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
    """Answer POST /api/embeddings with a vector that is not normalised, or none for no text."""
    body = read_fields(await relay.read(request, "embedding"), _OlderBody, _ACCEPTED)
    fields = {"truncate": True, "normalize": False, "keep_alive": read_keep_alive(body.keep_alive)}
    answer = await _call(relay, sender, body.model, body.prompt, fields)
    return json_response({"embedding": np.frombuffer(answer.values, "<f4").tolist()})


async def _call(
    relay: Relay, sender: HttpCaller, model: str, given: str | list[str], fields: Json
) -> Vectors:
    """Embed a text or a list of texts, with more `fields` of `Embed`. An empty text is no input."""
    inputs = [given] if given and isinstance(given, str) else list(given)
    fields |= {"id": 0, "inputs": inputs, "model": model, "priority": relay.priority(sender, model)}
    return await relay.call(sender, convert_fields(fields, Embed), Vectors)
