"""Writes a response, in which each block of the reply is an output item."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Finished
from laneway_daemon.doors.http.errors import status_of
from laneway_daemon.doors.http.responses.requests import Order
from laneway_daemon.doors.http.translation.blocks import Block, Blocks
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.writers import NAMED_EVENTS, Writer

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class Response(Writer):
    framing = NAMED_EVENTS

    def __init__(self, order: Order) -> None:
        self._tools, self._blocks = order.tools, Blocks()
        self._key, self._numbers = secrets.token_hex(12), count()
        self._output: list[Json] = []  # the items that are done
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": order.chat.options.model,
            "store": False,
            **{name: order.fields.get(name, usual) for name, usual in _REPEATED.items()},
        }

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def events(self, answer: Answer) -> Iterator[Json]:
        for change, block in self._blocks.feed(answer):
            if change == "opened":
                yield from self._open(block)
            elif change == "grew":
                yield self._content_event(block, "delta", delta=block.pieces[-1])
            else:
                yield from self._close(block)
        if isinstance(answer, Finished):
            response = self._ended(answer)
            yield self._event(response["status"], response=response)

    def failure(self, error: Error) -> Json:
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        failed = self._response("failed", error={"code": code, "message": str(error)})
        return self._event("failed", response=failed)

    def whole(self, answers: list[Answer]) -> Json:
        *_, last = (event for answer in answers for event in self.events(answer))
        response: Json = last["response"]
        return response

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress", [])
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            name = self._tools.naming(block.name)["name"]
            yield self._content_event(block, "done", arguments=block.text, name=name)
        else:
            yield self._content_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        item = self._item(block, "incomplete" if block.cut else "completed", [_part(block)])
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item = {"id": self._place(block)["item_id"], "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        call = {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
        return item | call | self._tools.naming(block.name)

    def _place(self, block: Block) -> Json:
        item_id = f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"
        place = {"item_id": item_id, "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _content_event(self, block: Block, stage: str, **fields: object) -> Json:
        event = self._event(f"{_EVENT_NAMES[block.kind]}.{stage}", **self._place(block), **fields)
        return event | {"logprobs": []} if block.kind == "text" else event

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: object) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": [*self._output], **unknown, **fields}

    def _ended(self, finished: Finished) -> Json:
        used = finished.usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.generated_tokens,
        }
        if finished.finish_reason == "length":
            why = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=why)
        return self._response("completed", usage=usage, completed_at=int(time.time()))


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
