"""Translates the bodies of /api/chat and /api/generate into requests."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import Priority, Tool
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Generate, Message, TextPart
from laneway_daemon.doors.http.ollama.options import translate_options
from laneway_daemon.doors.http.translation.chats import (
    ANY_OBJECT,
    chat_request,
    past_call,
    refuse_continuation,
    without_billing_line,
)
from laneway_daemon.doors.http.translation.fields import Json, TopCount, read, top_count, typed

NAMES = {
    "json_schema": "format",
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}
_NEUTRAL: dict[str, list[object]] = {
    "suffix": [""],
    "template": [""],
    "context": [[]],
    "images": [[]],
    "truncate": [False],
    "shift": [False],
}
_PASSING = {"metadata"}
_AT_ONCE = (0, "0", "0s", "0m", "0h")


class _Function(Struct):
    name: str
    arguments: Json | str | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Body(Struct):
    model: str
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    options: Json = {}
    logprobs: bool = False
    top_logprobs: TopCount = 0
    keep_alive: float | str | None = None


class _ChatBody(_Body):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)] = []
    tools: list[Tool] = []


class _GenerateBody(_Body):
    prompt: str = ""
    system: str = ""
    raw: bool = False


@dataclass(frozen=True)
class Order:
    request: Chat | Generate | None  # with nothing to answer, it only asks for the model's loading
    model: str
    stream: bool
    chat: bool


def chat_order(fields: Json, priority: Priority) -> Order:
    body = read(fields, _ChatBody, _PASSING, _NEUTRAL)
    if not body.messages:
        return _load(body)
    messages = [_message(index, message) for index, message in enumerate(body.messages)]
    refuse_continuation(messages)
    options = _options(body, priority) | {"tools": list(map(_tool, body.tools))}
    return _order(body, chat_request(without_billing_line(messages), options))


def generate_order(fields: Json, priority: Priority) -> Order:
    body = read(fields, _GenerateBody, _PASSING, _NEUTRAL)
    if not body.prompt:
        return _load(body)
    options = _options(body, priority)
    if not body.raw:
        system = [Message("system", body.system)] if body.system else []
        return _order(body, chat_request([*system, Message("user", body.prompt)], options))
    if body.system:
        raise InvalidRequest.of_field("system", "a raw prompt has no template to put it in")
    return _order(body, typed({"id": 0, "prompt": body.prompt, "options": options}, Generate))


def _order(body: _Body, request: Chat | Generate | None) -> Order:
    return Order(request, body.model, body.stream, isinstance(body, _ChatBody))


def _load(body: _Body) -> Order:
    if body.keep_alive in _AT_ONCE:
        raise Unsupported.of_field("keep_alive", "clients share a model, so none may unload it")
    return _order(body, None)


def _options(body: _Body, priority: Priority) -> Json:
    logprobs = top_count(body.logprobs, body.top_logprobs)
    schema = ANY_OBJECT if body.format == "json" else body.format
    return translate_options(body.options) | {
        "model": body.model,
        "priority": priority,
        "think": None if body.think is None else body.think not in (False, "", "none", "false"),
        "json_schema": None if schema == "" else schema,
        "logprobs": logprobs,
    }


def _message(index: int, message: _Message) -> Message:
    if message.images:
        raise Unsupported.of_field(
            f"messages[{index}].images", "they are not supported; send only text"
        )
    calls = [
        past_call(call.id or "", call.function.name, call.function.arguments or {})
        for call in message.tool_calls or ()
    ]
    return Message(
        message.role,
        message.content,
        name=message.tool_name,
        tool_calls=calls or None,
        tool_call_id=message.tool_call_id,
        reasoning=message.thinking,
    )


def _tool(tool: Tool) -> Json:
    """Ollama's Python package writes the type of a union as one string: "integer, string"."""
    fields: Json = msgspec.to_builtins(tool)
    properties = fields["function"].get("parameters", {}).get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        if isinstance(schema, dict) and isinstance(kinds := schema.get("type"), str):
            schema["type"] = kinds.split(", ") if ", " in kinds else kinds
    return fields
