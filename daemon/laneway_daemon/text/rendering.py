"""A chat and its tools are adapted to what the model's template can show, and then rendered."""

import datetime
import hashlib
import re
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import pairwise

from laneway_abi.errors import InvalidRequest
from laneway_daemon.schemas import rewrite, without_empty_lists
from laneway_daemon.text.folding import Mishandles, fold_chat
from laneway_daemon.text.notations import write_json
from laneway_daemon.text.past_reasoning import with_reasoning_as_text
from laneway_daemon.text.template import ChatTemplate
from laneway_daemon.text.tool_forms import GPT_OSS, HERMES, ID_CHARACTERS, ID_PATTERN, ToolForm
from laneway_daemon.text.tool_prompt import (
    Fields,
    with_calls_as_text,
    with_results_as_text,
    with_tool_prompt,
)


def render_chat(
    template: ChatTemplate,
    messages: list[Fields],
    tools: list[Fields],
    think: bool | None,
    date: datetime.date,
    variables: Mapping[str, object] = {},
) -> str:
    """Return the prompt for a chat. The template writes as much of its tool use as it can."""

    def fold(chat: list[Fields], offered: list[Fields]) -> list[Fields]:
        """Put a chat into an order of roles that the template shows."""
        return fold_chat(chat, partial(template.mishandles, with_tools=bool(offered)))

    def render(folded: list[Fields], offered: list[Fields]) -> str:
        """Render a chat, with its reasoning where the template looks for it."""
        placed = [template.place_reasoning(m) if "reasoning_content" in m else m for m in folded]
        return template.render(placed, think, offered, date, variables)

    has_past = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    form = template.form_for(with_tools=bool(tools)) if tools or has_past else None
    if not form:
        return render(fold(with_tool_prompt(messages, tools), []), [])

    tools = [tool | {"function": _fit_function(tool["function"], template)} for tool in tools]
    messages = _fit_calls(messages, form)
    if has_past and template.takes_reasoning_as_text:
        messages = list(map(with_reasoning_as_text, messages))
    if has_past and template.shows_results_as_the_users:
        messages = with_results_as_text(messages)
    if not template.written_form(bool(tools)):
        messages = with_calls_as_text(messages, form)
    folded = fold(messages, tools)
    if not _would_lose_text(folded, partial(template.mishandles, with_tools=bool(tools))):
        try:
            return render(folded, tools)
        except InvalidRequest:  # Mistral, for one, refuses a user's message after a result
            if not has_past:
                raise
    spelt = with_calls_as_text(messages, HERMES if form == GPT_OSS else form)
    return render(fold(with_results_as_text(spelt), tools), tools)


def _would_lose_text(folded: list[Fields], mishandles: Mishandles) -> bool:
    """Return whether the template would drop text beside a call, or a result that follows none."""
    has_both = any(message["content"] and "tool_calls" in message for message in folded)
    has_stray_result = any(
        message["role"] == "tool" and before["role"] != "tool" and "tool_calls" not in before
        for before, message in pairwise(folded)
    )
    return (has_both and mishandles("UBT")) or (has_stray_result and mishandles("UAT"))


def _fit_function(function: Fields, template: ChatTemplate) -> Fields:
    """Return a tool's definition with the changes that the template needs to render it."""
    if parameters := function.get("parameters"):
        function = function | {"parameters": rewrite(parameters, without_empty_lists)}
    if not template.takes_bare_tools:
        empty = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        function = empty | function
    listed = function.get("parameters", {}).get("properties")
    if isinstance(listed, dict) and not template.takes_any_default:
        listed = {name: _with_text_default(schema) for name, schema in listed.items()}
        function = function | {"parameters": function["parameters"] | {"properties": listed}}
    return function


def _with_text_default(schema: object) -> object:
    """Return a parameter's schema, with its default as a string if it is one of a few choices."""
    if not (isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}):
        return schema
    default = schema.get("default", "")
    return schema if isinstance(default, str) else schema | {"default": write_json(default)}


def _fit_calls(messages: list[Fields], form: ToolForm) -> list[Fields]:
    """Return a chat whose calls have the arguments and ids that `form` can write.

    A result without an id gets that of the next call in order.
    """
    fitted: list[Fields] = []
    waiting: deque[str] = deque()
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [_fit_call(call, form, f"{index} {at}") for at, call in enumerate(calls)]
            message = message | {"tool_calls": calls}
            waiting = deque(call.get("id", "") for call in calls)
        elif message["role"] == "tool" and form.has_ids:
            in_order = waiting.popleft() if waiting else ""
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or in_order)}
        fitted.append(message)
    return fitted


def _fit_call(call: Fields, form: ToolForm, place: str) -> Fields:
    """Return a call as `form` can write it. `place` stands in for a missing id."""
    function = call["function"]
    if form.notation and not isinstance(arguments := function["arguments"], dict):  # it was cut
        named = {"arguments": arguments} if arguments else {}
        call = call | {"function": function | {"arguments": named}}
    return call | {"id": _short_id(call.get("id") or place)} if form.has_ids else call


def _short_id(call_id: str) -> str:
    """Return the id itself if it matches `ID_PATTERN`, or else a hash of it that does."""
    if re.fullmatch(ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:ID_CHARACTERS]
