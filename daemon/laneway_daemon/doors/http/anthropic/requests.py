"""Translates the body of /v1/messages into a chat."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Message, TextPart
from laneway_daemon.doors.http.anthropic.content import Entry, entry_messages, referenced_tools
from laneway_daemon.doors.http.translation.chats import (
    as_turns,
    chat_request,
    function_tool,
    refuse_continuation,
)
from laneway_daemon.doors.http.translation.fields import SAMPLING, Json, read, sampling

NAMES = {"stop": "stop_sequences", "json_schema": "output_config.format"}
_PASSING = {
    *SAMPLING,
    "metadata",
    "cache_control",
    "service_tier",
    "speed",
    "inference_geo",
    "diagnostics",
    "user_profile_id",
    "workspace_id",
}


class _Tool(Struct):
    type: Literal["custom"] | None = None  # the others are Anthropic's to define or to run
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    format: _Format | None = None


class _Edit(Struct):
    type: str
    keep: Any = None


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class _Body(Struct):
    model: str
    messages: Annotated[list[Entry], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextPart] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: Json = {}
    output_format: _Format | None = None  # the older place of output_config.format
    context_management: _ContextManagement | None = None


def message_request(fields: Json, priority: Priority) -> Chat:
    body = read(fields, _Body, _PASSING, {"mcp_servers": [[]]})
    for edit in body.context_management.edits if body.context_management else ():
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise Unsupported.of_field(
                "context_management", f"the edit {edit.type[:80]!r} is not supported; leave it out"
            )
    output = read(body.output_config, _Output, {"effort"}, at="output_config.")
    wanted = output.format or body.output_format
    options = {
        **sampling(fields),
        **_tools(body),
        "model": body.model,
        "priority": priority,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "think": body.thinking is not None and body.thinking.type != "disabled",
        "json_schema": wanted and wanted.schema,
    }
    messages = [Message("system", body.system)] if body.system else []
    messages += (message for entry in body.messages for message in entry_messages(entry))
    refuse_continuation(messages)
    return chat_request(as_turns(messages), options)


def _tools(body: _Body) -> Json:
    """A deferred tool is offered once a search's result has referred to it."""
    choice = body.tool_choice or _ToolChoice()
    if choice.type == "tool" and not choice.name:
        raise InvalidRequest.of_field("tool_choice", "the type tool needs a name")
    found = {choice.name, *referenced_tools(body.messages)}
    chosen = {"any": "required", "tool": function_tool(choice.name or "")}
    return {
        "tools": [
            _tool(tool) for tool in body.tools if not tool.defer_loading or tool.name in found
        ],
        "tool_choice": chosen.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _tool(tool: _Tool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples of its arguments: {examples}".lstrip()
    return function_tool(
        tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
