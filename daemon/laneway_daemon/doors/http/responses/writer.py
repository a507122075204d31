"""A reply is written as a response, in which each of its segments is an output item."""

import secrets
import time
from collections.abc import Callable, Iterator
from itertools import count

from laneway_abi.errors import ContextExceeded, Error
from laneway_abi.protocol.answers import Answer, Finished
from laneway_daemon.doors.http.errors import message_of, status_of
from laneway_daemon.doors.http.openai.conventions import cache_details
from laneway_daemon.doors.http.responses.history import KEY_CHARACTERS
from laneway_daemon.doors.http.responses.requests import ResponsesRequest
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.segments import ReplySegment, Segmenter
from laneway_daemon.doors.http.translation.writers import NAMED_EVENTS, Writer

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ECHOED_DEFAULTS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


class ResponseWriter(Writer):
    """This formats a reply to /v1/responses as a response object, whole or as streamed events.

    Each stretch of reasoning or text, and each tool call, becomes one item of `output`. Reasoning
    is given as its own summary too, since some clients read only that. `keep` gets the response
    before its last event is sent, if it is to be stored.
    """

    framing = NAMED_EVENTS

    def __init__(self, asked: ResponsesRequest, keep: Callable[[Json], None] | None) -> None:
        self._tools, self._segments, self._keep = asked.tools, Segmenter(), keep
        self._key, self._numbers = secrets.token_hex(KEY_CHARACTERS // 2), count()
        self._output: list[Json] = []  # the items that are done
        self._common_fields = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": asked.chat.options.model,
            "store": bool(keep),
            **{name: asked.fields.get(name, usual) for name, usual in _ECHOED_DEFAULTS.items()},
        }

    def opening(self) -> Iterator[Json]:
        """Yield the events `response.created` and `response.in_progress`."""
        for name in ("created", "in_progress"):
            yield self._next_event(name, response=self._response_object("in_progress"))

    def heartbeat(self) -> list[Json]:
        """Return the event `response.in_progress` again."""
        return [self._next_event("in_progress", response=self._response_object("in_progress"))]

    def events(self, answer: Answer) -> Iterator[Json]:
        """Yield the events that open, extend and close output items for an answer.

        After a `Finished` answer, also yield `response.completed` or `response.incomplete`, which
        holds the whole response.
        """
        for change, segment in self._segments.feed(answer):
            if change == "opened":
                yield from self._open_item(segment)
            elif change == "grew":
                yield from self._grow_item(segment)
            else:
                yield from self._close_item(segment)
        if isinstance(answer, Finished):
            response = self._final_response(answer)
            if self._keep:
                self._keep(response)
            yield self._next_event(response["status"], response=response)

    def failure(self, error: Error) -> Json:
        """Return the event `response.failed`."""
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        code = "context_length_exceeded" if isinstance(error, ContextExceeded) else code
        said = {"code": code, "message": message_of(error)}
        failed = self._response_object("failed", error=said, store=False)
        return self._next_event("failed", response=failed)

    def whole(self, answers: list[Answer]) -> Json:
        """Return the unstreamed body, which is the response object that would end a stream."""
        *_, last = (event for answer in answers for event in self.events(answer))
        response: Json = last["response"]
        return response

    def _open_item(self, segment: ReplySegment) -> Iterator[Json]:
        """Yield `output_item.added` for a segment, and `content_part.added` unless a tool call."""
        item = self._to_output_item(segment, "in_progress", [])
        yield self._next_event("output_item.added", output_index=segment.index, item=item)
        if segment.kind != "call":
            yield self._next_event(
                "content_part.added", **self._item_position(segment), part=_to_content_part(segment)
            )
        if segment.kind == "reasoning":
            yield self._summary_event(segment, "part.added", part=_to_summary_part(segment))

    def _grow_item(self, segment: ReplySegment) -> Iterator[Json]:
        """Yield the `.delta` events for a segment's newest piece."""
        if not self._is_custom(segment):
            yield self._content_event(segment, "delta", delta=segment.pieces[-1])
        if segment.kind == "reasoning":
            yield self._summary_event(segment, "text.delta", delta=segment.pieces[-1])

    def _close_item(self, segment: ReplySegment) -> Iterator[Json]:
        """Yield the `.done` events of a finished segment, and add its item to `output`."""
        if self._is_custom(segment):
            place, text = self._item_position(segment), _custom_input(segment)
            yield self._next_event("custom_tool_call_input.delta", **place, delta=text)
            yield self._next_event("custom_tool_call_input.done", **place, input=text)
        elif segment.kind == "call":
            name = self._tools.client_name_of(segment.name)["name"]
            yield self._content_event(segment, "done", arguments=segment.text, name=name)
        else:
            yield self._content_event(segment, "done", text=segment.text)
            yield self._next_event(
                "content_part.done", **self._item_position(segment), part=_to_content_part(segment)
            )
        if segment.kind == "reasoning":
            yield self._summary_event(segment, "text.done", text=segment.text)
            yield self._summary_event(segment, "part.done", part=_to_summary_part(segment))
        item = self._to_output_item(
            segment, "incomplete" if segment.cut else "completed", [_to_content_part(segment)]
        )
        self._output.append(item)
        yield self._next_event("output_item.done", output_index=segment.index, item=item)

    def _to_output_item(self, segment: ReplySegment, status: str, content: list[Json]) -> Json:
        """Return a segment as an item of `output`: reasoning, a message or a call.

        `content` is ignored for a tool call.
        """
        item = {"id": self._item_position(segment)["item_id"], "status": status}
        if segment.kind == "reasoning":
            summary = [_to_summary_part(segment)] if content else []
            return item | {"type": "reasoning", "summary": summary, "content": content}
        if segment.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        call = {"type": "function_call", "arguments": segment.text}
        if self._is_custom(segment):
            call = {"type": "custom_tool_call", "input": _custom_input(segment)}
        return item | call | {"call_id": segment.call_id} | self._tools.client_name_of(segment.name)

    def _is_custom(self, segment: ReplySegment) -> bool:
        """Return whether a segment is the call of a tool that takes free text."""
        return segment.kind == "call" and self._tools.is_custom(segment.name)

    def _summary_event(self, segment: ReplySegment, stage: str, **fields: object) -> Json:
        """Return the event of a `stage`, such as "text.delta", for the summary of reasoning."""
        place = {"item_id": self._item_position(segment)["item_id"], "output_index": segment.index}
        return self._next_event(f"reasoning_summary_{stage}", **place, summary_index=0, **fields)

    def _item_position(self, segment: ReplySegment) -> Json:
        """Return a segment's `item_id`, `output_index` and, unless a tool call, `content_index`."""
        item_id = f"{_ID_PREFIXES[segment.kind]}_{self._key}{segment.index}"
        place = {"item_id": item_id, "output_index": segment.index}
        return place if segment.kind == "call" else place | {"content_index": 0}

    def _content_event(self, segment: ReplySegment, stage: str, **fields: object) -> Json:
        """Return the event of a `stage`, "delta" or "done", for a segment's text or arguments."""
        event = self._next_event(
            f"{_EVENT_NAMES[segment.kind]}.{stage}", **self._item_position(segment), **fields
        )
        return event | {"logprobs": []} if segment.kind == "text" else event

    def _next_event(self, kind: str, /, **fields: object) -> Json:
        """Return an event of the type `response.KIND`, with the next sequence number."""
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response_object(self, status: str, **fields: object) -> Json:
        """Return the response object, with the output items that are done so far."""
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {
            **self._common_fields,
            "status": status,
            "output": [*self._output],
            **unknown,
            **fields,
        }

    def _final_response(self, finished: Finished) -> Json:
        """Return the response object of an ended reply, with its token counts.

        Its status is "incomplete" if the reply ran out of tokens, and otherwise "completed".
        """
        used = finished.usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": cache_details([used]) | {"cache_write_tokens": 0},
            "output_tokens": used.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._segments.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.generated_tokens,
        }
        if finished.finish_reason == "length":
            why = {"reason": "max_output_tokens"}
            return self._response_object("incomplete", usage=usage, incomplete_details=why)
        return self._response_object("completed", usage=usage, completed_at=int(time.time()))


def _to_content_part(segment: ReplySegment) -> Json:
    """Return a segment of reasoning or text as the content part of its output item."""
    if segment.kind == "reasoning":
        return {"type": "reasoning_text", "text": segment.text}
    return {"type": "output_text", "text": segment.text, "annotations": [], "logprobs": []}


def _to_summary_part(segment: ReplySegment) -> Json:
    """Return a segment of reasoning as the part of its item's `summary`."""
    return {"type": "summary_text", "text": segment.text}


def _custom_input(segment: ReplySegment) -> str:
    """Return the text of a custom tool's call, or "" if the call is not complete."""
    return str((segment.arguments or {}).get("input", ""))
