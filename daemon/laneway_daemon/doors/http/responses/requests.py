"""The body of /v1/responses is translated into a chat."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from laneway_abi.errors import Unsupported
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import Chat, Message
from laneway_daemon.doors.http.openai.conventions import METADATA, Format, schema_for
from laneway_daemon.doors.http.responses.items import input_messages
from laneway_daemon.doors.http.responses.tools import OfferedTools
from laneway_daemon.doors.http.translation.chats import chat_request, merge_same_role_messages
from laneway_daemon.doors.http.translation.fields import (
    Json,
    read_fields,
)
from laneway_daemon.doors.http.translation.sampling import (
    OTHER_SAMPLERS,
    SHARED_OPTIONS,
    read_shared_options,
)

FIELD_NAMES = {"max_tokens": "max_output_tokens", "json_schema": "text.format", "messages": "input"}
_ACCEPTED = {
    *SHARED_OPTIONS,
    *METADATA,
    "previous_response_id",
    "tools",
    "tool_choice",
    "client_metadata",
    "stream_options",
    "max_tool_calls",  # of hosted tools, and there are none
}
_NEUTRAL_VALUES: dict[str, list[object]] = {
    **OTHER_SAMPLERS,
    "conversation": [],
    "prompt": [],
    "background": [False],
    "top_logprobs": [0],
    "context_management": [[]],
}
_LOGPROBS = "message.output_text.logprobs"


class _Text(Struct):
    """This is the `text` object of a /v1/responses body, whose `format` asks for text or JSON."""

    format: Format | None = None


class _Reasoning(Struct):
    """This is a body's `reasoning`: an `effort` of "none" turns reasoning off, and others on."""

    effort: str | None = None


class _Body(Struct):
    """This is the JSON body of POST /v1/responses, as `translate_response` parses it.

    The tools and the SHARED_OPTIONS, such as `temperature`, are read separately.
    """

    model: str
    input: list[Json]
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json = {}
    instructions: str = ""
    max_output_tokens: int | None = None
    parallel_tool_calls: bool = True
    stream: bool = False
    include: list[str] = []
    text: Json = {}
    reasoning: Json = {}


@dataclass(frozen=True)
class ResponsesRequest:
    """A Responses request is the parsed body of a POST to /v1/responses.

    It holds the daemon's own `Chat` request, and the fields that the response must repeat.
    """

    chat: Chat
    tools: OfferedTools
    stream: bool
    store: bool
    fields: Json  # a response repeats its settings


def translate_response(fields: Json, priority: Priority) -> ResponsesRequest:
    """Translate the body of /v1/responses into a `ResponsesRequest`, which holds a `Chat`.

    Its `input` must be whole, as `whole_input` gives it.
    """
    body = read_fields(fields, _Body, _ACCEPTED, _NEUTRAL_VALUES)
    if _LOGPROBS in body.include:
        raise Unsupported.of_field(
            "include", f"{_LOGPROBS} is not supported; use /v1/chat/completions"
        )
    usual = ["verbosity"] * (body.text.get("verbosity") == "medium")  # any other is noted
    text = read_fields(body.text, _Text, usual, at="text.")
    effort = read_fields(
        body.reasoning,
        _Reasoning,
        {"summary", "generate_summary", "context"},
        {"mode": ["standard"]},
        at="reasoning.",
    ).effort
    tools = OfferedTools(fields)
    options = {
        **read_shared_options(fields),
        **tools.options(),
        "model": body.model,
        "priority": priority,
        "max_tokens": body.max_output_tokens,
        "parallel_tool_calls": body.parallel_tool_calls,
        "json_schema": schema_for(text.format),
        "reasoning_effort": effort or None,
        "chat_template_kwargs": body.chat_template_kwargs,
        "truncate": body.truncation == "auto",
    }
    instructions = [Message("system", body.instructions)] if body.instructions else []
    messages = merge_same_role_messages([*instructions, *input_messages(body.input)])
    return ResponsesRequest(chat_request(messages, options), tools, body.stream, body.store, fields)
