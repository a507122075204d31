"""Translates the body of /v1/responses into a chat."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from laneway_abi.errors import Unsupported
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import MAX_MESSAGES, Chat, Message
from laneway_daemon.doors.http.openai.conventions import METADATA, Format, schema_for
from laneway_daemon.doors.http.responses.items import input_messages
from laneway_daemon.doors.http.responses.tools import Tools
from laneway_daemon.doors.http.translation.chats import as_turns, chat_request
from laneway_daemon.doors.http.translation.fields import SAMPLING, Json, read, sampling

NAMES = {"max_tokens": "max_output_tokens", "json_schema": "text.format", "messages": "input"}
_PASSING = {
    *SAMPLING,
    *METADATA,
    "tools",
    "tool_choice",
    "client_metadata",
    "stream_options",
    "max_tool_calls",  # of hosted tools, and there are none
}
_NEUTRAL: dict[str, list[object]] = {
    "background": [False],
    "truncation": ["disabled"],
    "top_logprobs": [0],
    "context_management": [[]],
}
_STATEFUL = ("previous_response_id", "conversation", "prompt")
_LOGPROBS = "message.output_text.logprobs"


class _Text(Struct):
    format: Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Body(Struct):
    model: str
    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]
    instructions: str = ""
    max_output_tokens: int | None = None
    parallel_tool_calls: bool = True
    stream: bool = False
    include: list[str] = []
    text: Json = {}
    reasoning: Json = {}


@dataclass(frozen=True)
class Order:
    chat: Chat
    tools: Tools
    stream: bool
    fields: Json  # a response repeats its settings


def response_order(fields: Json, priority: Priority) -> Order:
    if stateful := next((name for name in _STATEFUL if name in fields), None):
        raise Unsupported.of_field(
            stateful, "nothing is stored here; send the whole exchange as input"
        )
    body = read(fields, _Body, _PASSING, _NEUTRAL)
    if _LOGPROBS in body.include:
        raise Unsupported.of_field(
            "include", f"{_LOGPROBS} is not supported; use /v1/chat/completions"
        )
    text = read(body.text, _Text, neutral={"verbosity": ["medium"]}, at="text.")
    effort = read(
        body.reasoning,
        _Reasoning,
        {"summary", "generate_summary"},
        {"context": ["auto"], "mode": ["standard"]},
        at="reasoning.",
    ).effort
    tools = Tools(fields)
    options = {
        **sampling(fields),
        **tools.options(),
        "model": body.model,
        "priority": priority,
        "max_tokens": body.max_output_tokens,
        "parallel_tool_calls": body.parallel_tool_calls,
        "json_schema": schema_for(text.format),
        "think": effort != "none" if effort else None,
    }
    instructions = [Message("system", body.instructions)] if body.instructions else []
    messages = as_turns([*instructions, *input_messages(body.input)])
    return Order(chat_request(messages, options), tools, body.stream, fields)
