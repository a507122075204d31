"""Writes a reply as Ollama's lines, or as one of them."""

from collections.abc import Iterator
from datetime import UTC, datetime

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_abi.protocol.records import Usage
from laneway_daemon.doors.http.ollama.errors import ollama_error
from laneway_daemon.doors.http.ollama.requests import Order
from laneway_daemon.doors.http.replies import Replies
from laneway_daemon.doors.http.translation.blocks import Blocks, chunk_of
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.logprobs import entries
from laneway_daemon.doors.http.translation.writers import JSON_LINES, Writer


def line(order: Order, text: str = "", **said: object) -> Json:
    said = {name: value for name, value in said.items() if value}
    head = {"model": order.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    if order.chat:
        return head | {"message": {"role": "assistant", "content": text, **said}}
    return head | {"response": text, **said}


class Reply(Writer):
    framing = JSON_LINES

    def __init__(self, order: Order, replies: Replies) -> None:
        self._order, self._spell = order, replies.spell
        self._blocks, self._calls = Blocks(), 0

    def events(self, answer: Answer) -> Iterator[Json]:
        chunk, calls = chunk_of(answer), list(self._whole_calls(answer))
        if chunk.text or chunk.reasoning or chunk.logprobs or calls:
            yield self._line(chunk, calls)
        if isinstance(answer, Finished):  # some clients read no content from the last line
            yield line(self._order) | _ending(answer)

    def failure(self, error: Error) -> Json:
        return ollama_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        chunk, finished = Chunk(0, "", []), answers[-1]
        for answer in answers:
            chunk.extend(chunk_of(answer))
        calls = [call for answer in answers for call in self._whole_calls(answer)]
        assert isinstance(finished, Finished)
        return self._line(chunk, calls) | _ending(finished)

    def _line(self, chunk: Chunk, calls: list[Json]) -> Json:
        fields = line(self._order, chunk.text, thinking=chunk.reasoning, tool_calls=calls)
        if chunk.logprobs:
            fields["logprobs"] = entries(chunk.logprobs, self._spell)
        return fields

    def _whole_calls(self, answer: Answer) -> Iterator[Json]:
        """Arguments are an object here, so a call that was cut inside them has no form."""
        for change, block in self._blocks.feed(answer):
            if change == "closed" and block.kind == "call" and block.arguments is not None:
                function = {"index": self._calls, "name": block.name, "arguments": block.arguments}
                self._calls += 1
                yield {"id": block.call_id, "function": function}


def _ending(finished: Finished) -> Json:
    reason = "length" if finished.finish_reason == "length" else "stop"
    return {"done": True, "done_reason": reason, **_usage(finished.usage)}


def _usage(used: Usage) -> Json:
    spans_ms = {
        "total_duration": used.queue_ms + used.prefill_ms + used.decode_ms,
        "load_duration": used.queue_ms,  # the wait for a lane, which includes any loading
        "prompt_eval_duration": used.prefill_ms,
        "eval_duration": used.decode_ms,
    }
    spans_ns = {name: max(1, round(ms * 1e6)) for name, ms in spans_ms.items()}  # clients divide
    return spans_ns | {"prompt_eval_count": used.prompt_tokens, "eval_count": used.generated_tokens}
