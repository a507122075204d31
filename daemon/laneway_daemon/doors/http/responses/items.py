"""The items of a request's `input` are read as messages."""

from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.requests import Message, TextPart, join_parts
from laneway_daemon.doors.http.responses.tools import full_name
from laneway_daemon.doors.http.translation.chats import past_call
from laneway_daemon.doors.http.translation.fields import Json, convert_fields


class _Part(Struct):
    """This is one text entry in the `content`, `summary` or `output` of an item of `input`."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Message(Struct, tag="message"):
    """This is a `message` item in the `input` of /v1/responses: a role and its text."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(Struct, tag="reasoning"):
    """This is a `reasoning` item in `input`: an earlier reply's reasoning, whole or summarised."""

    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Call(Struct, tag="function_call"):
    """This is a `function_call` item in `input`: a tool call from an earlier reply."""

    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _Result(Struct, tag="function_call_output"):
    """This is a `function_call_output` item in `input`: the result of the tool call `call_id`."""

    output: str | list[_Part]
    call_id: str | None = None


class _Input(Struct):
    """This wraps the `input` list of /v1/responses, so that an error's path starts with `input`."""

    input: list[_Message | _Reasoning | _Call | _Result]


def input_messages(items: str | list[Json]) -> list[Message]:
    """Return one message for each item of `input`. A string is one message from the user."""
    if isinstance(items, str):
        return [Message("user", items)]
    tagged = [item | {"type": item.get("type") or "message"} for item in items]
    return list(map(_translate_item, convert_fields({"input": tagged}, _Input).input))


def _translate_item(item: _Message | _Reasoning | _Call | _Result) -> Message:
    """Return an item of `input` as a `Message`, with the role "developer" changed to "system"."""
    match item:
        case _Message(role, content):
            role = "system" if role == "developer" else role
            if isinstance(content, str):
                return Message(role, content)
            return Message(role, [TextPart("text", part.text) for part in content])
        case _Reasoning(content, summary):
            return Message("assistant", reasoning=_join_content(content or summary or ""))
        case _Call(call_id, name, arguments, namespace):
            call = past_call(call_id, full_name(namespace, name), arguments)
            return Message("assistant", tool_calls=[call])
        case _Result(output, call_id):
            return Message("tool", _join_content(output), tool_call_id=call_id)


def _join_content(content: str | list[_Part]) -> str:
    """Return content as one string, whether it was given whole or in parts."""
    return content if isinstance(content, str) else join_parts(part.text for part in content)
