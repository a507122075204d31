"""Chat templates look for an earlier reply's reasoning in one of these places."""

from collections.abc import Callable

from laneway_abi.protocol.requests import join_paragraphs
from laneway_daemon.text.tool_prompt import Fields

Placement = Callable[[Fields], Fields]  # it takes a message that has `reasoning_content`


def _as_reasoning_content(message: Fields) -> Fields:
    """Leave the reasoning where most templates look."""
    return message


def _as_thinking(message: Fields) -> Fields:
    """Put the reasoning in the field `thinking`, as LFM2.5 takes it."""
    return message | {"thinking": message["reasoning_content"]}


def _as_only_text_of_a_call(message: Fields) -> Fields:
    """Put the reasoning in `thinking`, with any text beside a call, as gpt-oss refuses both."""
    if not message.get("tool_calls"):
        return _as_thinking(message)
    thinking = join_paragraphs([message["reasoning_content"], message["content"]])
    return message | {"thinking": thinking, "content": ""}


def _as_content_part(message: Fields) -> Fields:
    """Put the reasoning in a part of the content, as Mistral takes it."""
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}


def with_reasoning_as_text(message: Fields) -> Fields:
    """Return a message with any reasoning that led to its calls at the start of its text."""
    if not (message.get("tool_calls") and message.get("reasoning_content")):
        return message
    thought = f"<think>{message['reasoning_content']}</think>"
    return message | {"content": "\n".join(filter(None, [thought, message["content"]]))}


PLACEMENTS = (_as_reasoning_content, _as_thinking, _as_only_text_of_a_call, _as_content_part)
