"""A reply is written as one of Anthropic's messages."""

import secrets
from collections.abc import Iterator

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Finished
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Chat
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.anthropic.errors import anthropic_error
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.segments import ReplySegment, Segmenter
from laneway_daemon.doors.http.translation.writers import NAMED_EVENTS, Writer

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    """This formats a reply to /v1/messages as an Anthropic message, whole or as streamed events.

    Each stretch of reasoning or text, and each tool call, becomes one content block.
    """

    framing = NAMED_EVENTS

    def __init__(self, chat: Chat, queue: AnswerQueue) -> None:
        self._segments, ticket = Segmenter(), queue.tickets[chat.id]
        self._clamped = ticket.max_tokens != chat.options.max_tokens
        self._stop_sequences = chat.options.stop_strings
        self._empty_message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": chat.options.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage_fields(
                Usage(len(ticket.prompt))
            ),  # what the cache holds is not yet known
        }

    def opening(self) -> list[Json]:
        """Return the event `message_start`, which holds the message without its content."""
        return [{"type": "message_start", "message": self._empty_message}]

    def heartbeat(self) -> list[Json]:
        """Return the event `ping`."""
        return [{"type": "ping"}]

    def events(self, answer: Answer) -> Iterator[Json]:
        """Yield the `content_block_*` events for an answer.

        After a `Finished` answer, also yield `message_delta` and `message_stop`.
        """
        for change, segment in self._segments.feed(answer):
            at = {"index": segment.index}
            if change == "opened":
                yield {
                    "type": "content_block_start",
                    **at,
                    "content_block": _to_content_block(segment),
                }
            elif change == "grew":
                kind, field = _DELTAS[segment.kind]
                delta = {"type": kind, field: segment.pieces[-1]}
                yield {"type": "content_block_delta", **at, "delta": delta}
            else:
                yield {"type": "content_block_stop", **at}
        if isinstance(answer, Finished):
            usage = _usage_fields(answer.usage)
            yield {"type": "message_delta", "delta": self._stop_fields(answer), "usage": usage}
            yield {"type": "message_stop"}

    def failure(self, error: Error) -> Json:
        """Return the event `error`."""
        return anthropic_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        """Return the unstreamed body: the message with its content, `stop_reason` and `usage`."""
        changes = (change for answer in answers for change in self._segments.feed(answer))
        content = [_to_content_block(segment) for change, segment in changes if change == "closed"]
        finished = answers[-1]
        assert isinstance(finished, Finished)
        ending = self._stop_fields(finished) | {"usage": _usage_fields(finished.usage)}
        return self._empty_message | {"content": content} | ending

    def _stop_fields(self, finished: Finished) -> Json:
        """Return Anthropic's `stop_reason` and `stop_sequence` for a finished reply."""
        # A stop string of the model's preset, and not of the request's, is an end of its turn.
        sequence = finished.stop_string if self._stop_sequences else None
        if finished.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._clamped else "max_tokens"
        elif sequence:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._segments.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _to_content_block(segment: ReplySegment) -> Json:
    """Return a `ReplySegment` of the reply as a `thinking`, `text` or `tool_use` content block.

    A tool call whose arguments are incomplete gets an empty `input`.
    """
    if segment.kind == "reasoning":
        return {"type": "thinking", "thinking": segment.text, "signature": ""}
    if segment.kind == "text":
        return {"type": "text", "text": segment.text}
    arguments = segment.arguments or {}
    return {"type": "tool_use", "id": segment.call_id, "name": segment.name, "input": arguments}


def _usage_fields(used: Usage) -> Json:
    """Return token counts as Anthropic's `usage`, whose `input_tokens` leaves out cached ones."""
    return {
        "input_tokens": used.prompt_tokens - used.cached_tokens,
        "cache_read_input_tokens": used.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": used.generated_tokens,
    }
