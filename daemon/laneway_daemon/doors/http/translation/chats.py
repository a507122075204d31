"""The messages and tools that a dialect has read become one chat request."""

import json
from itertools import groupby

import msgspec
from msgspec.structs import replace

from laneway_abi.errors import Unsupported
from laneway_abi.protocol.requests import (
    Chat,
    Function,
    Message,
    ToolCall,
    join_paragraphs,
)
from laneway_daemon.doors.http.translation.fields import Json, convert_fields

ANY_OBJECT = {"type": "object"}  # the schema of every API's "JSON mode"
_BILLING = "x-anthropic-billing-header:"


def chat_request(messages: list[Message], options: Json) -> Chat:
    """Build a `Chat` request with the id 0, or raise an Error that names the invalid field.

    The checks are the same as for a request on the Unix socket.
    """
    return convert_fields(
        {"id": 0, "messages": msgspec.to_builtins(messages), "options": options}, Chat
    )


def function_tool(name: str, **spec: object) -> Json:
    """Return `{"type": "function", "function": ...}`, for the option `tools` or `tool_choice`.

    `spec` has the function's fields besides its name, such as `description` and `parameters`.
    """
    return {"type": "function", "function": {"name": name, **spec}}


def past_call(call_id: str, name: str, arguments: Json | str) -> ToolCall:
    """Build the `ToolCall` of an earlier reply, from arguments given as a dict or as JSON text."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(Function(name, text), call_id)


def without_billing_line(messages: list[Message]) -> list[Message]:
    """Return the messages without any `x-anthropic-billing-header:` line that opens the first.

    Only a system or developer message with others after it is changed. An agent writes that line
    for its vendor, and proxies carry it into the other dialects. It changes with every turn, and so
    would spoil the prefix cache.
    """
    if len(messages) < 2 or (first := messages[0]).role not in ("system", "developer"):
        return messages
    if not first.text.startswith(_BILLING):
        return messages
    rest = first.text.partition("\n")[2]
    return [replace(first, content=rest), *messages[1:]] if rest else messages[1:]


def merge_same_role_messages(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of the same role, except for tool results.

    A billing header that opens the system prompt is dropped, as `without_billing_line` describes.
    """
    turns: list[Message] = []
    for role, group in groupby(without_billing_line(messages), lambda message: message.role):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        turns.append(
            Message(
                role,
                join_paragraphs(message.text for message in run),
                tool_calls=[call for message in run for call in message.tool_calls or ()] or None,
                reasoning=join_paragraphs(message.reasoning for message in run) or None,
            )
        )
    return turns


def refuse_continuation(messages: list[Message]) -> None:
    """Raise Unsupported if the last message is the assistant's, which some APIs would continue."""
    if messages and messages[-1].role == "assistant":
        raise Unsupported.of_field(
            "messages",
            "a last message of the assistant's cannot be continued; end with the user's "
            "or with a tool's result",
        )
