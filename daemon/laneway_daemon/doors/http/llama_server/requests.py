"""The bodies of /infill and /completion are translated into a `Generate` request."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import Generate, Prompt, SourceFile
from laneway_daemon.doors.http.translation.chats import with_enforceable_schemas
from laneway_daemon.doors.http.translation.fields import Json, convert_fields, read_fields
from laneway_daemon.doors.http.translation.sampling import (
    OTHER_SAMPLERS,
    SHARED_OPTIONS,
    read_shared_options,
    without_empty_stops,
)

FIELD_NAMES = {"max_tokens": "n_predict", "suffix": "input_suffix", "files": "input_extra"}
_ACCEPTED = {*SHARED_OPTIONS, "cache_prompt"}
_NEUTRAL_VALUES: dict[str, list[object]] = OTHER_SAMPLERS | {"n_probs": [0], "n_cmpl": [1]}


class Body(Struct, kw_only=True):
    """These are the fields that the two bodies share."""

    model: str
    stream: bool = False
    n_predict: int | None = None
    max_tokens: int = -1
    stop: list[str] = []
    grammar: str = ""
    json_schema: Json | None = None
    n_indent: int = 0  # the reply ends before a line with less indentation
    t_max_predict_ms: float = 0  # after this long, it ends with the line that it is in
    response_fields: Annotated[list[str], Meta(max_length=256)] = []


class _CompletionBody(Body):
    """This is the JSON body of POST /completion."""

    prompt: Prompt


class _InfillBody(Body):
    """This is the JSON body of POST /infill. Its `prompt` is the line so far, after the prefix."""

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[SourceFile] = []
    prompt: str = ""


@dataclass(frozen=True)
class LlamaRequest:
    """This is a translated body. One that `only_warms` the cache has its one token thrown away."""

    request: Generate
    body: Body
    only_warms: bool


def translate_completion(fields: Json, priority: Priority) -> LlamaRequest:
    """Translate the body of /completion."""
    body = read_fields(fields, _CompletionBody, _ACCEPTED, _NEUTRAL_VALUES)
    return _translate(fields, body, priority, prompt=body.prompt)


def translate_infill(fields: Json, priority: Priority) -> LlamaRequest:
    """Translate the body of /infill."""
    body = read_fields(fields, _InfillBody, _ACCEPTED, _NEUTRAL_VALUES)
    prefix, files = body.input_prefix + body.prompt, msgspec.to_builtins(body.input_extra)
    return _translate(fields, body, priority, prompt=prefix, suffix=body.input_suffix, files=files)


def _translate(fields: Json, body: Body, priority: Priority, **prompt: object) -> LlamaRequest:
    """Return the request for a body, given the fields of `Generate` that make its prompt."""
    longest = body.max_tokens if body.n_predict is None else body.n_predict
    options = read_shared_options(fields) | {
        "model": body.model,
        "priority": priority,
        "max_tokens": None if longest < 0 else longest or 1,
        "stop": without_empty_stops(body.stop),
        "grammar": body.grammar or None,
        "json_schema": body.json_schema,
        "truncate": True,
    }
    if fields.get("seed") == -1:  # asks for a random one
        del options["seed"]
    whole = {"id": 0, **prompt, "options": with_enforceable_schemas(options)}
    return LlamaRequest(convert_fields(whole, Generate), body, only_warms=longest == 0)
