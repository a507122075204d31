"""The bodies of /api/chat and /api/generate are translated into requests."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import Priority, Tool
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Generate, Message, TextPart
from laneway_daemon.doors.http.ollama.keep_alive import read_keep_alive
from laneway_daemon.doors.http.ollama.options import translate_options
from laneway_daemon.doors.http.translation.chats import (
    ANY_OBJECT,
    chat_request,
    past_call,
    refuse_continuation,
    without_billing_line,
)
from laneway_daemon.doors.http.translation.fields import (
    Json,
    TopCount,
    convert_fields,
    logprobs_option,
    read_fields,
)

FIELD_NAMES = {
    "json_schema": "format",
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "suffix": [""],
    "template": [""],
    "context": [[]],
    "images": [[]],
    "truncate": [False],
    "shift": [False],
}
_ACCEPTED = {"metadata"}


class _Function(Struct):
    """This is the `function` of an earlier tool call: the tool's name and its arguments."""

    name: str
    arguments: Json | str | None = None


class _Call(Struct):
    """This is a tool call from an earlier reply, in a message's `tool_calls` in /api/chat."""

    function: _Function
    id: str | None = None


class _Message(Struct):
    """This is one of the `messages` of /api/chat, which `_translate_message` makes a `Message`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Body(Struct):
    """These are the fields that the JSON bodies of /api/chat and /api/generate share."""

    model: str
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    options: Json = {}
    logprobs: bool = False
    top_logprobs: TopCount = 0
    keep_alive: float | str | None = None


class _ChatBody(_Body):
    """This is the JSON body of POST /api/chat, as `translate_chat` parses it."""

    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)] = []
    tools: list[Tool] = []


class _GenerateBody(_Body):
    """This is the JSON body of POST /api/generate, as `translate_generate` parses it."""

    prompt: str = ""
    system: str = ""
    raw: bool = False


@dataclass(frozen=True)
class OllamaRequest:
    """This is a translated body of /api/chat or /api/generate, with how to format the response.

    `request` is what to submit, or None if the client only wants the model loaded. `chat` is true
    for /api/chat.
    """

    request: Chat | Generate | None  # with nothing to answer, it only asks for the model's loading
    model: str
    stream: bool
    chat: bool


def translate_chat(fields: Json, priority: Priority) -> OllamaRequest:
    """Translate the body of /api/chat into an `OllamaRequest` that holds a `Chat`.

    With no messages it holds None, and only asks to load the model.
    """
    body = read_fields(fields, _ChatBody, _ACCEPTED, _NEUTRAL_VALUES)
    if not body.messages:
        return _wrap_request(body, None)
    messages = [_translate_message(index, message) for index, message in enumerate(body.messages)]
    refuse_continuation(messages)
    options = _translate_body_options(body, priority) | {
        "tools": list(map(_translate_tool, body.tools))
    }
    return _wrap_request(body, chat_request(without_billing_line(messages), options))


def translate_generate(fields: Json, priority: Priority) -> OllamaRequest:
    """Translate the body of /api/generate into an `OllamaRequest`.

    It holds a `Chat`, or a `Generate` if `raw` is set. With no prompt it holds None, and only asks
    to load the model.
    """
    body = read_fields(fields, _GenerateBody, _ACCEPTED, _NEUTRAL_VALUES)
    if not body.prompt:
        return _wrap_request(body, None)
    options = _translate_body_options(body, priority)
    if not body.raw:
        system = [Message("system", body.system)] if body.system else []
        return _wrap_request(body, chat_request([*system, Message("user", body.prompt)], options))
    if body.system:
        raise InvalidRequest.of_field("system", "a raw prompt has no template to put it in")
    return _wrap_request(
        body, convert_fields({"id": 0, "prompt": body.prompt, "options": options}, Generate)
    )


def _wrap_request(body: _Body, request: Chat | Generate | None) -> OllamaRequest:
    """Return an `OllamaRequest` of `request` and the body's model, `stream` flag and route."""
    return OllamaRequest(request, body.model, body.stream, isinstance(body, _ChatBody))


def _translate_body_options(body: _Body, priority: Priority) -> Json:
    """Return the request options from the fields that /api/chat and /api/generate share."""
    logprobs = logprobs_option(body.logprobs, body.top_logprobs)
    schema = ANY_OBJECT if body.format == "json" else body.format
    return translate_options(body.options) | {
        "model": body.model,
        "priority": priority,
        "think": None if body.think is None else body.think not in (False, "", "none", "false"),
        "json_schema": None if schema == "" else schema,
        "logprobs": logprobs,
        "keep_alive": read_keep_alive(body.keep_alive),
    }


def _translate_message(index: int, message: _Message) -> Message:
    """Return an Ollama message as a `Message`, or raise Unsupported if it has images.

    `index` is its position in `messages`, for that error to name.
    """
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


def _translate_tool(tool: Tool) -> Json:
    """Return a tool as an entry of the option `tools`, with parameters' union types as lists.

    Ollama's Python package writes the type of a union as one string: "integer, string".
    """
    fields: Json = msgspec.to_builtins(tool)
    properties = fields["function"].get("parameters", {}).get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        if isinstance(schema, dict) and isinstance(kinds := schema.get("type"), str):
            schema["type"] = kinds.split(", ") if ", " in kinds else kinds
    return fields
