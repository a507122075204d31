"""The body of /v1/messages is translated into a chat."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Message, TextPart
from laneway_daemon.doors.http.anthropic.content import (
    InputMessage,
    referenced_tools,
    to_socket_messages,
)
from laneway_daemon.doors.http.translation.chats import (
    chat_request,
    function_tool,
    leave_out_hosted_tool,
    merge_same_role_messages,
)
from laneway_daemon.doors.http.translation.fields import (
    Json,
    read_fields,
)
from laneway_daemon.doors.http.translation.sampling import (
    OTHER_SAMPLERS,
    SHARED_OPTIONS,
    read_shared_options,
    without_empty_stops,
)

FIELD_NAMES = {
    "reasoning_budget": "thinking.budget_tokens",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
}
_ACCEPTED = {
    *SHARED_OPTIONS,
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
    """This is one of the `tools` of /v1/messages: a function that the model may call.

    With `defer_loading`, it is hidden until a `tool_reference` or the `tool_choice` names it.
    """

    type: str | None = None  # any but "custom" is Anthropic's to define or to run
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    """This is a body's `tool_choice`: whether the model may or must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    """The field `thinking` turns the model's reasoning on or off, and may bound it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Format(Struct):
    """This is a body's `output_config.format` or `output_format`: a JSON Schema for the reply."""

    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    """This is a body's `output_config`, with the reply's schema and the reasoning's effort."""

    format: _Format | None = None
    effort: str | None = None


class _Edit(Struct):
    """This is one of `context_management.edits`, which asks to clear part of a chat's history.

    Only a `clear_thinking` edit that keeps everything is accepted, since it changes nothing.
    """

    type: str
    keep: Any = None


class _ContextManagement(Struct):
    """This is a body's `context_management`, a list of edits that would trim a chat's history.

    None is carried out: `translate_message` refuses any that would remove something.
    """

    edits: list[_Edit] = []


class _Body(Struct):
    """This is the JSON body of POST /v1/messages, as `translate_message` parses it.

    The SHARED_OPTIONS, such as `temperature`, are read separately.
    """

    model: str
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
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


def translate_message(fields: Json, priority: Priority) -> Chat:
    """Translate the body of /v1/messages into a `Chat`, or raise an Error for a bad field."""
    fields = {name: value for name, value in fields.items() if (name, value) != ("mcp_servers", [])}
    body = read_fields(fields, _Body, _ACCEPTED, OTHER_SAMPLERS | {"container": []})
    for edit in body.context_management.edits if body.context_management else ():
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise Unsupported.of_field(
                "context_management", f"the edit {edit.type[:80]!r} is not supported; leave it out"
            )
    output = read_fields(body.output_config, _OutputConfig, at="output_config.")
    wanted = output.format or body.output_format
    thinking = body.thinking if body.thinking and body.thinking.type != "disabled" else None
    options = {
        **read_shared_options(fields),
        **_tool_options(body),
        "model": body.model,
        "priority": priority,
        "max_tokens": body.max_tokens,
        "stop": without_empty_stops(body.stop_sequences),
        "think": bool(thinking),
        "reasoning_budget": thinking and thinking.budget_tokens,
        "reasoning_effort": thinking and output.effort,
        "continue_final_message": True,
        "json_schema": wanted and wanted.schema,
    }
    messages = [Message("system", body.system)] if body.system else []
    messages += (message for entry in body.messages for message in to_socket_messages(entry))
    return chat_request(merge_same_role_messages(messages), options)


def _tool_options(body: _Body) -> Json:
    """Return the request options `tools`, `tool_choice` and `parallel_tool_calls` from a body.

    A tool marked `defer_loading` is left out unless a `tool_reference` or the `tool_choice` names
    it.
    """
    choice = body.tool_choice or _ToolChoice()
    if choice.type == "tool" and not choice.name:
        raise InvalidRequest.of_field("tool_choice", "the type tool needs a name")
    found = {choice.name, *referenced_tools(body.messages)}
    chosen = {"any": "required", "tool": function_tool(choice.name or "")}
    tools = []
    for index, tool in enumerate(body.tools):
        if tool.type in (None, "custom"):
            tools += [_translate_tool(tool)] * (not tool.defer_loading or tool.name in found)
        elif tool.name == choice.name:
            raise Unsupported.of_field(
                "tool_choice", f"it forces {tool.type!r:.80}, which only Anthropic's server has"
            )
        else:
            leave_out_hosted_tool(f"tools[{index}]", tool.type)
    return {
        "tools": tools,
        "tool_choice": chosen.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _translate_tool(tool: _Tool) -> Json:
    """Return a tool as an entry of the option `tools`, with `input_examples` in its description."""
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples of its arguments: {examples}".lstrip()
    return function_tool(
        tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
