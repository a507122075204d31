"""The items of a request's `input` are read as messages."""

from typing import Literal

from msgspec import Struct

from laneway_abi.errors import Unsupported
from laneway_abi.protocol.requests import Message, TextPart, join_parts
from laneway_daemon.doors.http.openai.conventions import refusal_as_text
from laneway_daemon.doors.http.responses.tools import full_name
from laneway_daemon.doors.http.translation.chats import note_for_unreadable, past_call
from laneway_daemon.doors.http.translation.fields import Json, convert_fields
from laneway_daemon.doors.http.translation.notes import ignore

_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output"),
)


class _Part(Struct):
    """This is one text entry in the `content`, `summary` or `output` of an item of `input`."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Attachment(Struct):
    """This is an entry in a tool's `output`, which need not be text."""

    type: str
    text: str | None = None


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

    output: str | list[_Attachment]
    call_id: str | None = None


class _CustomCall(Struct, tag="custom_tool_call"):
    """This is a `custom_tool_call` item in `input`: an earlier call with free text."""

    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _CustomResult(_Result, tag="custom_tool_call_output"):
    """This is a `custom_tool_call_output` item in `input`."""


_Item = _Message | _Reasoning | _Call | _Result | _CustomCall | _CustomResult


class _Input(Struct):
    """This wraps the `input` list of /v1/responses, so that an error's path starts with `input`."""

    input: list[_Item]


def input_messages(items: list[Json]) -> list[Message]:
    """Return one message for each item of `input`, but for the traces of hosted tools."""
    tagged = []
    for index, item in enumerate(items):
        if (kind := item.get("type") or "message") in _HOSTED_ITEMS:
            refusal = Unsupported.of_field(f"input[{index}].type", f"{kind!r} is not supported")
            ignore(f"input[type={kind}]", refusal)
        elif isinstance(parts := item.get("content"), list):
            tagged.append(item | {"type": kind, "content": list(map(refusal_as_text, parts))})
        else:
            tagged.append(item | {"type": kind})
    return list(map(_translate_item, convert_fields({"input": tagged}, _Input).input))


def _translate_item(item: _Item) -> Message:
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
        case _CustomCall(call_id, name, text, namespace):
            call = past_call(call_id, full_name(namespace, name), {"input": text})
            return Message("assistant", tool_calls=[call])
        case _Result(output, call_id):
            parts = [_Attachment("text", output)] if isinstance(output, str) else output
            texts = (note_for_unreadable(it.type) if it.text is None else it.text for it in parts)
            return Message("tool", join_parts(texts), tool_call_id=call_id)


def _join_content(content: str | list[_Part]) -> str:
    """Return content as one string, whether it was given whole or in parts."""
    return content if isinstance(content, str) else join_parts(part.text for part in content)
