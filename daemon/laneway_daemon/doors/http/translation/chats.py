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
from laneway_daemon.doors.http.translation.notes import ignore, is_strict
from laneway_daemon.schemas import Schema, rewrite

ANY_OBJECT = {"type": "object"}  # the schema of every API's "JSON mode"
_BILLING = "x-anthropic-billing-header:"


def chat_request(messages: list[Message], options: Json, **more: object) -> Chat:
    """Build a `Chat` request with the id 0, or raise an Error that names the invalid field.

    The checks are the same as for a request on the Unix socket.
    """
    fields = {
        "messages": msgspec.to_builtins(messages),
        "options": with_enforceable_schemas(options),
    }
    return convert_fields({"id": 0, **fields, **more}, Chat)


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


def leave_out_hosted_tool(field: str, kind: object) -> None:
    """Note that a tool which its API's own server would run is offered, and is being left out."""
    refusal = Unsupported.of_field(f"{field}.type", f"{kind!r:.80} is not supported")
    ignore(f"tools[type={kind}]", refusal)


def without_hosted_tools(fields: Json, *other_types: str) -> Json:
    """Return a body in OpenAI's shape with only those `tools` that its client runs."""
    if not isinstance(offered := fields.get("tools"), list):
        return fields
    tools = []
    for index, tool in enumerate(offered):
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind in (None, "function", "custom", *other_types):
            tools.append(tool)
        else:
            leave_out_hosted_tool(f"tools[{index}]", kind)
    return fields | {"tools": tools}


def note_for_unreadable(kind: object) -> str:
    """Return the text that stands for a part of a tool's result that is no text, such as an image.

    A client keeps that part in the history, so to refuse it would block every later turn.
    """
    ignore(f"tool_result[type={kind}]")
    what = "An image" if "image" in str(kind) else "A file"
    return f"[{what} was left out here, because this model reads only text.]"


def with_enforceable_schemas(options: Json) -> Json:
    """Return options whose strict schemas lack `uniqueItems`, which no grammar can enforce.

    Pydantic writes it for a set, and drops repeated items itself as it reads the reply.
    """

    def without_uniqueness(part: Schema) -> Schema:
        if part.get("uniqueItems") is not True:
            return part
        ignore("uniqueItems")
        return {keyword: value for keyword, value in part.items() if keyword != "uniqueItems"}

    def enforceable(holder: Json, key: str) -> Json:
        schema = holder.get(key)
        return (
            holder | {key: rewrite(schema, without_uniqueness)}
            if isinstance(schema, dict)
            else holder
        )

    if is_strict():
        return options
    tools = [
        tool | {"function": enforceable(tool["function"], "parameters")}
        if tool["function"].get("strict")
        else tool
        for tool in options.get("tools", ())
    ]
    return enforceable(options, "json_schema") | {"tools": tools}
