"""The bodies of OpenAI's two completion routes are translated into requests."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import Count, Priority, Tool
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Generate
from laneway_daemon.doors.http.openai.conventions import (
    METADATA,
    Format,
    keep_allowed_tools,
    schema_for,
)
from laneway_daemon.doors.http.openai.messages import read_messages
from laneway_daemon.doors.http.translation.chats import (
    chat_request,
    function_tool,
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
from laneway_daemon.doors.http.translation.sampling import (
    OTHER_SAMPLERS,
    SHARED_OPTIONS,
    read_shared_options,
    without_empty_stops,
)

MAX_CHOICES = 128
_COMPLETION_TOKENS = 16  # the API's default on the older route
_SAME_NAME = {
    "model",
    "think",
    "json_schema",
    "regex",
    "grammar",
    "parallel_tool_calls",
}
_LENGTH_NAMES = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
_BUDGET_NAMES = ("reasoning_budget", "thinking_budget_tokens", "thinking_token_budget")
_ACCEPTED = {*_SAME_NAME, *_LENGTH_NAMES, *SHARED_OPTIONS, *METADATA, "prediction", "cache_prompt"}
_ACCEPTED |= {"stop", "stop_token_ids"}
_NEUTRAL_VALUES: dict[str, list[object]] = {
    **OTHER_SAMPLERS,
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
    **{name: [] for name in ("structured_outputs", "chat_template", "audio")},
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "suffix": [""],
    "best_of": [1],
    "echo": [False],
    "truncate_prompt_tokens": [],
}


class _StreamOptions(Struct):
    """This is a body's `stream_options`, which says whether a stream ends with token counts."""

    include_usage: bool | None = None


class _Reasoning(Struct):
    """This is a body's `reasoning`, as OpenRouter takes it."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Count | None = None


class _NamedSchema(Struct):
    """This is a body's `response_format.json_schema`, of which only `schema` is read."""

    schema: Json | None = None


class _ResponseFormat(Format):
    """This is a body's `response_format`, which asks for free text or for JSON.

    A JSON Schema may be given in `schema`, or nested in `json_schema`.
    """

    json_schema: _NamedSchema | None = None


class _FunctionName(Struct):
    """This is the `function` object inside a `tool_choice`, which holds only a tool's name."""

    name: str


class _NamedTool(Struct, tag="function"):
    """This names one tool: as a `tool_choice` that forces its call, or within `allowed_tools`."""

    function: _FunctionName


class _AllowedList(Struct):
    """This is `tool_choice.allowed_tools`: which tools may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class _AllowedTools(Struct, tag="allowed_tools"):
    """This is a `tool_choice` of the type `allowed_tools`, which permits only some of the tools."""

    allowed_tools: _AllowedList


class _Body(Struct, kw_only=True):
    """These are the fields that the bodies of /v1/chat/completions and /v1/completions share.

    Those that pass straight into a request's options, such as `temperature`, are read separately.
    """

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None


class _ChatBody(_Body):
    """This is the JSON body of POST /v1/chat/completions, as `translate_chat` parses it."""

    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: str | None = None
    reasoning: _Reasoning | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedTools = "auto"


class _CompletionBody(_Body):
    """This is the JSON body of POST /v1/completions, as `translate_completion` parses it."""

    prompt: str | list[Any]
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: str = ""


@dataclass(frozen=True)
class CompletionRequest:
    """This is a translated body of /v1/chat/completions or /v1/completions.

    It holds a `Chat` or `Generate` request for each reply in `choices`, and the settings that
    `CompletionWriter` needs. A prompt's `n` requests are next to each other.
    """

    requests: list[Chat | Generate]
    n: int
    stream: bool
    include_usage: bool
    echo: bool = False


def translate_chat(fields: Json, priority: Priority) -> CompletionRequest:
    """Translate the body of /v1/chat/completions into `n` `Chat` requests, one for each reply."""
    accepted = {*_ACCEPTED, *_BUDGET_NAMES}
    if fields.get("verbosity") == "medium":  # any other is a hint, which is noted as ignored
        accepted.add("verbosity")
    body = read_fields(without_hosted_tools(fields), _ChatBody, accepted, _NEUTRAL_VALUES)
    messages = without_billing_line(read_messages(body.messages))
    if not body.add_generation_prompt and messages[-1].role != "assistant":
        raise Unsupported.of_field(
            "add_generation_prompt", "it may be false only to continue the assistant's last message"
        )
    continues = body.continue_final_message or not body.add_generation_prompt
    options = {
        **_translate_options(fields, body, priority),
        **_tool_options(body),
        **_reasoning_options(fields, body),
        "logprobs": logprobs_option(body.logprobs, body.top_logprobs),
        "continue_final_message": continues or body.messages[-1].get("prefix") is True,
    }
    return _expand_choices(body, [chat_request(messages, options)])


def translate_completion(fields: Json, priority: Priority) -> CompletionRequest:
    """Translate the body of /v1/completions into `n` `Generate` requests for each prompt.

    Raise InvalidRequest if that makes more than MAX_CHOICES.
    """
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
    if body.suffix and body.echo:
        raise Unsupported.of_field("echo", "it cannot go with a suffix")
    options = with_enforceable_schemas(options) | {
        "logprobs": body.logprobs,
        "prompt_logprobs": body.echo and body.logprobs is not None,
    }
    requests: list[Chat | Generate] = [
        convert_fields(
            {"id": 0, "prompt": prompt, "suffix": body.suffix or None, "options": options}, Generate
        )
        for prompt in prompts
    ]
    return _expand_choices(body, requests, echo=body.echo)


def _expand_choices(
    body: _Body, requests: list[Chat | Generate], *, echo: bool = False
) -> CompletionRequest:
    """Return a `CompletionRequest` in which each prompt's request is repeated `n` times.

    Each copy has its index as its id, and its own `branch` option, so that it samples differently.
    """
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
    """Return the request options from the fields that both OpenAI completion routes share.

    `response_format` becomes `json_schema`. A schema from both raises InvalidRequest.
    """
    options = read_shared_options(fields) | {
        name: fields[name] for name in _SAME_NAME & fields.keys()
    }
    if (longest := next((fields[it] for it in _LENGTH_NAMES if it in fields), None)) is not None:
        options["max_tokens"] = None if longest == -1 else longest  # as llama-server takes it
    options["stop"] = without_empty_stops(fields.get("stop"))
    options["stop_tokens"] = fields.get("stop_token_ids", [])
    if (wanted := body.response_format) and wanted.json_schema:
        wanted = replace(wanted, schema=wanted.json_schema.schema)
    if (schema := schema_for(wanted)) is not None:
        if "json_schema" in options:
            raise InvalidRequest.of_field("response_format", "give it or json_schema, not both")
        options["json_schema"] = schema
    return options | {"priority": priority}


def _reasoning_options(fields: Json, body: _ChatBody) -> Json:
    """Return the request options about reasoning, under whichever names a body gives them."""
    nested = body.reasoning or _Reasoning()
    budget = next((fields[name] for name in _BUDGET_NAMES if name in fields), nested.max_tokens)
    switch = body.chat_template_kwargs.get("enable_thinking")
    return {
        "think": fields.get("think", nested.enabled) if switch is None else switch,
        "reasoning_effort": body.reasoning_effort or nested.effort or None,
        "reasoning_budget": None if budget == -1 else budget,
        "chat_template_kwargs": body.chat_template_kwargs,
    }


def _tool_options(body: _ChatBody) -> Json:
    """Return the request options `tools` and `tool_choice` from an OpenAI chat body."""
    tools = msgspec.to_builtins(body.tools)
    match body.tool_choice:
        case _NamedTool(function):
            return {"tools": tools, "tool_choice": function_tool(function.name)}
        case _AllowedTools(allowed):
            names = [tool.function.name for tool in allowed.tools]
            return {"tools": keep_allowed_tools(tools, names), "tool_choice": allowed.mode}
        case mode:
            return {"tools": tools, "tool_choice": mode}
