"""Reads the items of a response's `input` as messages."""

from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.requests import Message, TextPart, join_parts
from laneway_daemon.doors.http.responses.tools import full_name
from laneway_daemon.doors.http.translation.chats import past_call
from laneway_daemon.doors.http.translation.fields import Json, typed


class _Part(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _Result(Struct, tag="function_call_output"):
    output: str | list[_Part]
    call_id: str | None = None


class _Input(Struct):
    input: list[_Message | _Reasoning | _Call | _Result]


def input_messages(items: str | list[Json]) -> list[Message]:
    """One for each item."""
    if isinstance(items, str):
        return [Message("user", items)]
    tagged = [item | {"type": item.get("type") or "message"} for item in items]
    return list(map(_message, typed({"input": tagged}, _Input).input))


def _message(item: _Message | _Reasoning | _Call | _Result) -> Message:
    match item:
        case _Message(role, content):
            role = "system" if role == "developer" else role
            if isinstance(content, str):
                return Message(role, content)
            return Message(role, [TextPart("text", part.text) for part in content])
        case _Reasoning(content, summary):
            return Message("assistant", reasoning=_text(content or summary or ""))
        case _Call(call_id, name, arguments, namespace):
            call = past_call(call_id, full_name(namespace, name), arguments)
            return Message("assistant", tool_calls=[call])
        case _Result(output, call_id):
            return Message("tool", _text(output), tool_call_id=call_id)


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else join_parts(part.text for part in content)
