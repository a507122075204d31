"""Writes a reply as one of Anthropic's messages."""

import secrets
from collections.abc import Iterator

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Finished
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Chat
from laneway_daemon.doors.http.anthropic.errors import anthropic_error
from laneway_daemon.doors.http.replies import Replies
from laneway_daemon.doors.http.translation.blocks import Block, Blocks
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.writers import NAMED_EVENTS, Writer

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    framing = NAMED_EVENTS

    def __init__(self, chat: Chat, replies: Replies) -> None:
        self._blocks, ticket = Blocks(), replies.tickets[chat.id]
        self._clamped = ticket.max_tokens != chat.options.max_tokens
        self._empty: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": chat.options.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(len(ticket.prompt))),  # what the cache holds is not yet known
        }

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty}]

    def events(self, answer: Answer) -> Iterator[Json]:
        for change, block in self._blocks.feed(answer):
            at = {"index": block.index}
            if change == "opened":
                yield {"type": "content_block_start", **at, "content_block": _content(block)}
            elif change == "grew":
                kind, field = _DELTAS[block.kind]
                delta = {"type": kind, field: block.pieces[-1]}
                yield {"type": "content_block_delta", **at, "delta": delta}
            else:
                yield {"type": "content_block_stop", **at}
        if isinstance(answer, Finished):
            usage = _usage(answer.usage)
            yield {"type": "message_delta", "delta": self._stop(answer), "usage": usage}
            yield {"type": "message_stop"}

    def failure(self, error: Error) -> Json:
        return anthropic_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        changes = (change for answer in answers for change in self._blocks.feed(answer))
        content = [_content(block) for change, block in changes if change == "closed"]
        finished = answers[-1]
        assert isinstance(finished, Finished)
        ending = self._stop(finished) | {"usage": _usage(finished.usage)}
        return self._empty | {"content": content} | ending

    def _stop(self, finished: Finished) -> Json:
        if finished.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._clamped else "max_tokens"
        elif finished.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._blocks.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": finished.stop_string}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = block.arguments or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(used: Usage) -> Json:
    """In this API, the three counts of input add up to the prompt."""
    return {
        "input_tokens": used.prompt_tokens - used.cached_tokens,
        "cache_read_input_tokens": used.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": used.generated_tokens,
    }
