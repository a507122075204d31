"""The bodies of /api/chat and /api/generate are translated into requests."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import Priority, Tool
from laneway_abi.protocol.requests import (
    MAX_MESSAGES,
    Chat,
    Generate,
    Message,
    TextPart,
    join_paragraphs,
    join_parts,
)
from laneway_daemon.doors.http.ollama.keep_alive import read_keep_alive
from laneway_daemon.doors.http.ollama.options import translate_options
from laneway_daemon.doors.http.translation.chats import (
    ANY_OBJECT,
    chat_request,
    note_for_unreadable,
    past_call,
    with_enforceable_schemas,
    without_billing_line,
    without_hosted_tools,
)
from laneway_daemon.doors.http.translation.fields import (
    Json,
    TopCount,
    convert_fields,
    logprobs_option,
    read_fields,
)
from laneway_daemon.doors.http.translation.notes import ignore

FIELD_NAMES = {
    "penalty_window": "repeat_last_n",
    "json_schema": "format",
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "suffix": [""],
    "template": [""],
    "context": [[]],
    "images": [[]],
}
# Some clients put these beside `options`, and not in it.
_MISPLACED = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k"}
_MISPLACED |= {"max_output_tokens": "num_predict", "max_tokens": "num_predict"}
_ACCEPTED = {*_MISPLACED, "metadata", "shift"}  # no reply outruns the context, so none is shifted
_ROLES = ("system", "developer", "user", "assistant", "tool", "thinking")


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

    role: str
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
    truncate: bool = True


class _ChatBody(_Body):
    """This is the JSON body of POST /api/chat, as `translate_chat` parses it."""

    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)] = []
    tools: list[Tool] = []
    tool_choice: str | Json = "auto"
    continue_final_message: bool = True


class _GenerateBody(_Body):
    """This is the JSON body of POST /api/generate, as `translate_generate` parses it."""

    prompt: str = ""
    system: str = ""
    raw: bool = False
    suffix: str = ""
    context: list[int] = []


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
    body = read_fields(without_hosted_tools(fields), _ChatBody, _ACCEPTED, _NEUTRAL_VALUES)
    if not body.messages:
        return _wrap_request(body, None)
    options = _translate_body_options(fields, body, priority) | {
        "tools": list(map(_translate_tool, body.tools)),
        "tool_choice": body.tool_choice,
        "continue_final_message": body.continue_final_message,
    }
    messages = without_billing_line(_translate_messages(body.messages))
    return _wrap_request(body, chat_request(messages, options))


def translate_generate(fields: Json, priority: Priority) -> OllamaRequest:
    """Translate the body of /api/generate into an `OllamaRequest`.

    It holds a `Chat`, or a `Generate` if there is a suffix or `raw` is set. With no text it holds
    None, and only asks to load the model.
    """
    body = read_fields(fields, _GenerateBody, _ACCEPTED, _NEUTRAL_VALUES)
    if not (body.prompt or body.suffix):
        return _wrap_request(body, None)
    options = _translate_body_options(fields, body, priority)
    if not (body.raw or body.suffix):
        messages = [Message("system", body.system)] * bool(body.system)
        messages.append(Message("user", body.prompt))
        return _wrap_request(body, chat_request(messages, options, context=body.context))
    if body.system and body.suffix:
        ignore("system")  # as in Ollama's templates for code
    elif body.system or body.context:
        name = "system" if body.system else "context"
        raise InvalidRequest.of_field(name, "a raw prompt has no template to put it in")
    prompt = {"id": 0, "prompt": body.prompt, "suffix": body.suffix or None}
    generate = convert_fields(prompt | {"options": with_enforceable_schemas(options)}, Generate)
    return _wrap_request(body, generate)


def _wrap_request(body: _Body, request: Chat | Generate | None) -> OllamaRequest:
    """Return an `OllamaRequest` of `request` and the body's model, `stream` flag and route."""
    return OllamaRequest(request, body.model, body.stream, isinstance(body, _ChatBody))


def _translate_body_options(fields: Json, body: _Body, priority: Priority) -> Json:
    """Return the request options from the fields that /api/chat and /api/generate share."""
    misplaced = {option: fields[name] for name, option in _MISPLACED.items() if name in fields}
    options = translate_options(misplaced | body.options)
    schema = ANY_OBJECT if body.format == "json" else body.format
    think = None if body.think is None else body.think not in (False, "", "none", "false")
    if isinstance(body.think, str) and think and body.think != "true":
        options["reasoning_effort"] = body.think
    return options | {
        "model": body.model,
        "priority": priority,
        "think": think,
        "json_schema": None if schema == "" else schema,
        "logprobs": logprobs_option(body.logprobs, body.top_logprobs),
        "keep_alive": read_keep_alive(body.keep_alive),
        "truncate": body.truncate,
    }


def _translate_messages(given: list[_Message]) -> list[Message]:
    """Return a chat's messages. One of the role `thinking` is the reasoning of the next reply."""
    messages: list[Message] = []
    for index, each in enumerate(given):
        message, last = _translate_message(index, each), messages[-1] if messages else None
        if last and given[index - 1].role.lower() == "thinking" and message.role == "assistant":
            reasoning = join_paragraphs([messages.pop().reasoning, message.reasoning])
            message = replace(message, reasoning=reasoning)
        messages.append(message)
    return messages


def _translate_message(index: int, message: _Message) -> Message:
    """Return an Ollama message as a `Message`, or raise Unsupported if a person's has images.

    `index` is its position in `messages`, for an error to name.
    """
    role: Any = message.role.lower()
    if role not in _ROLES:
        raise InvalidRequest.of_field(f"messages[{index}].role", f"give one of {', '.join(_ROLES)}")
    calls = [
        past_call(call.id or "", call.function.name, call.function.arguments or {})
        for call in message.tool_calls or ()
    ]
    translated = Message(
        role,
        message.content,
        name=message.tool_name,
        tool_calls=calls or None,
        tool_call_id=message.tool_call_id,
        reasoning=message.thinking,
    )
    if message.images and role == "tool":
        return replace(
            translated, content=join_parts([translated.text, note_for_unreadable("image")])
        )
    if message.images:
        raise Unsupported.of_field(
            f"messages[{index}].images", "they are not supported; send only text"
        )
    return Message("assistant", reasoning=translated.text) if role == "thinking" else translated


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
