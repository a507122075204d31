"""The bodies of OpenAI's two completion routes are translated into requests."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.options import Count, Priority, Tool
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Generate
from laneway_daemon.doors.http.openai.conventions import (
    METADATA,
    Format,
    keep_allowed_tools,
    schema_for,
)
from laneway_daemon.doors.http.translation.chats import function_tool, without_billing_line
from laneway_daemon.doors.http.translation.fields import (
    SHARED_OPTIONS,
    Json,
    TopCount,
    convert_fields,
    logprobs_option,
    read_fields,
    read_shared_options,
)

MAX_CHOICES = 128
_COMPLETION_TOKENS = 16  # the API's default on the older route
_SAME_NAME = {
    "model",
    "think",
    "max_tokens",
    "stop",
    "json_schema",
    "regex",
    "grammar",
    "parallel_tool_calls",
}
_ACCEPTED = {*_SAME_NAME, *SHARED_OPTIONS, *METADATA, "prediction", "cache_prompt"}
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "suffix": [""],
    "best_of": [1],
}
_IGNORED_MESSAGE_FIELDS = {
    "parsed",
    "cache_control",
}  # in a message; they add nothing to its content


class _StreamOptions(Struct):
    """The stream options say whether a stream ends with the usage."""

    include_usage: bool | None = None


class _TemplateSwitches(Struct, forbid_unknown_fields=True):
    """The template switches are the `chat_template_kwargs` that are supported."""

    enable_thinking: bool | None = None


class _NamedSchema(Struct):
    """A named schema is the `json_schema` of a response format. Only its schema is read."""

    schema: Json | None = None


class _ResponseFormat(Format):
    """The response format is a format whose schema may be nested in `json_schema`."""

    json_schema: _NamedSchema | None = None


class _FunctionName(Struct):
    """This object holds the name of a function that a tool choice refers to."""

    name: str


class _NamedTool(Struct, tag="function"):
    """A named tool is a tool choice that refers to one function."""

    function: _FunctionName


class _AllowedList(Struct):
    """This object lists the tools that may be called, and says whether a call is required."""

    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class _AllowedTools(Struct, tag="allowed_tools"):
    """This tool choice limits the model to some of the tools."""

    allowed_tools: _AllowedList


class _Body(Struct, kw_only=True):
    """The body has the fields of both routes that are not simply options."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None


class _ChatBody(_Body):
    """The chat body has the fields of /v1/chat/completions."""

    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateSwitches | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedTools = "auto"


class _CompletionBody(_Body):
    """The completion body has the fields of /v1/completions."""

    prompt: str | list[Any]
    logprobs: TopCount | None = None
    echo: bool = False


@dataclass(frozen=True)
class CompletionRequest:
    """A completion request is a translated body, with one of the socket's requests for each choice.

    A prompt's `n` choices are next to each other.
    """

    requests: list[Chat | Generate]
    n: int
    stream: bool
    include_usage: bool
    echo: bool = False


def translate_chat(fields: Json, priority: Priority) -> CompletionRequest:
    """Translate the body of /v1/chat/completions."""
    body = read_fields(fields, _ChatBody, _ACCEPTED, _NEUTRAL_VALUES)
    logprobs = logprobs_option(body.logprobs, body.top_logprobs)
    options = (
        _translate_options(fields, body, priority) | _tool_options(body) | {"logprobs": logprobs}
    )
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    if body.chat_template_kwargs and body.chat_template_kwargs.enable_thinking is not None:
        options["think"] = body.chat_template_kwargs.enable_thinking
    elif body.reasoning_effort:
        options.setdefault("think", body.reasoning_effort != "none")
    # Clients send a reply's message back whole, with its empty refusal, annotations and the like.
    messages = [
        {
            name.replace("reasoning_content", "reasoning"): value
            for name, value in message.items()
            if value not in (None, []) and name not in _IGNORED_MESSAGE_FIELDS
        }
        for message in body.messages
    ]
    chat = convert_fields({"id": 0, "messages": messages, "options": options}, Chat)
    return _expand_choices(body, [replace(chat, messages=without_billing_line(chat.messages))])


def translate_completion(fields: Json, priority: Priority) -> CompletionRequest:
    """Translate the body of /v1/completions, which may have several prompts."""
    body = read_fields(fields, _CompletionBody, _ACCEPTED, _NEUTRAL_VALUES)
    several = (
        isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    )
    prompts = body.prompt if several else [body.prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise InvalidRequest.of_field(
            "prompt", f"{len(prompts)} prompts times n is over the limit of {MAX_CHOICES} choices"
        )
    options = {"max_tokens": _COMPLETION_TOKENS} | _translate_options(fields, body, priority)
    options |= {
        "logprobs": body.logprobs,
        "prompt_logprobs": body.echo and body.logprobs is not None,
    }
    requests: list[Chat | Generate] = [
        convert_fields({"id": 0, "prompt": prompt, "options": options}, Generate)
        for prompt in prompts
    ]
    return _expand_choices(body, requests, echo=body.echo)


def _expand_choices(
    body: _Body, requests: list[Chat | Generate], *, echo: bool = False
) -> CompletionRequest:
    """Repeat each prompt's request `n` times, each with its own id and its own draws."""
    choices = [
        replace(
            request, id=index * body.n + branch, options=replace(request.options, branch=branch)
        )
        for index, request in enumerate(requests)
        for branch in range(body.n)
    ]
    return CompletionRequest(
        choices,
        body.n,
        body.stream,
        bool(body.stream_options and body.stream_options.include_usage),
        echo,
    )


def _translate_options(fields: Json, body: _Body, priority: Priority) -> Json:
    """Return the socket's options for the fields that both routes share."""
    options = read_shared_options(fields) | {
        name: fields[name] for name in _SAME_NAME & fields.keys()
    }
    if (wanted := body.response_format) and wanted.json_schema:
        wanted = replace(wanted, schema=wanted.json_schema.schema)
    if (schema := schema_for(wanted)) is not None:
        if "json_schema" in options:
            raise InvalidRequest.of_field("response_format", "give it or json_schema, not both")
        options["json_schema"] = schema
    return options | {"priority": priority}


def _tool_options(body: _ChatBody) -> Json:
    """Return the socket's options for a body's tools and its choice among them."""
    tools = msgspec.to_builtins(body.tools)
    match body.tool_choice:
        case _NamedTool(function):
            return {"tools": tools, "tool_choice": function_tool(function.name)}
        case _AllowedTools(allowed):
            names = [tool.function.name for tool in allowed.tools]
            return {"tools": keep_allowed_tools(tools, names), "tool_choice": allowed.mode}
        case mode:
            return {"tools": tools, "tool_choice": mode}
