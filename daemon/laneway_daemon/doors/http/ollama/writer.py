"""A reply is written as Ollama's JSON lines, or whole as one of them."""

from collections.abc import Iterator
from datetime import UTC, datetime

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Chat
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.ollama.errors import ollama_error
from laneway_daemon.doors.http.ollama.requests import OllamaRequest
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.logprobs import logprob_entries
from laneway_daemon.doors.http.translation.segments import Segmenter, chunk_of
from laneway_daemon.doors.http.translation.writers import JSON_LINES, Writer


def reply_line(asked: OllamaRequest, text: str = "", **said: object) -> Json:
    """Return one JSON object of a response to /api/chat or /api/generate, with `done` false.

    `said` has the fields that go beside the text, such as `thinking`. Empty ones are left out.
    """
    said = {name: value for name, value in said.items() if value}
    head = {"model": asked.model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    if asked.chat:
        return head | {"message": {"role": "assistant", "content": text, **said}}
    return head | {"response": text, **said}


class OllamaWriter(Writer):
    """This formats a reply to /api/chat or /api/generate, as JSON lines or as one whole object.

    A tool call is sent only once it is complete.
    """

    framing = JSON_LINES

    def __init__(self, asked: OllamaRequest, queue: AnswerQueue) -> None:
        self._asked, self._spell = asked, queue.spell
        self._segments, self._calls = Segmenter(), 0
        self._context = list(queue.tickets[0].prompt)

    def events(self, answer: Answer) -> Iterator[Json]:
        """Yield a JSON line for an answer's content, if any, and a `done` line at the end."""
        chunk, calls = chunk_of(answer), list(self._take_complete_calls(answer))
        if chunk.text or chunk.reasoning or chunk.logprobs or calls:
            yield self._chunk_line(chunk, calls)
        if isinstance(answer, Finished):  # some clients read no content from the last line
            yield reply_line(self._asked) | self._ending(answer)

    def failure(self, error: Error) -> Json:
        """Return the line that reports an error."""
        return ollama_error(error)

    def whole(self, answers: list[Answer]) -> Json:
        """Return the unstreamed body: one object with the whole reply, `done` and the usage."""
        chunk, finished = Chunk(0, "", []), answers[-1]
        for answer in answers:
            chunk.extend(chunk_of(answer))
        calls = [call for answer in answers for call in self._take_complete_calls(answer)]
        assert isinstance(finished, Finished)
        return self._chunk_line(chunk, calls) | self._ending(finished)

    def _ending(self, finished: Finished) -> Json:
        """Return the fields of the last line. Generate's `context` lets a next request go on."""
        has_context = not self._asked.chat and isinstance(self._asked.request, Chat)
        return _ending_fields(finished) | ({"context": self._context} if has_context else {})

    def _chunk_line(self, chunk: Chunk, calls: list[Json]) -> Json:
        """Return the JSON line with a chunk's text, reasoning and logprobs, and tool `calls`."""
        fields = reply_line(self._asked, chunk.text, thinking=chunk.reasoning, tool_calls=calls)
        if chunk.logprobs:
            fields["logprobs"] = logprob_entries(chunk.logprobs, self._spell)
        return fields

    def _take_complete_calls(self, answer: Answer) -> Iterator[Json]:
        """Take in an answer, and yield the tool calls that it completes.

        Arguments are an object in this API, so a tool call that was cut off inside them is left
        out.
        """
        self._context += chunk_of(answer).tokens
        for change, segment in self._segments.feed(answer):
            if change == "closed" and segment.kind == "call" and segment.arguments is not None:
                function = {
                    "index": self._calls,
                    "name": segment.name,
                    "arguments": segment.arguments,
                }
                self._calls += 1
                yield {"id": segment.call_id, "function": function}


def _ending_fields(finished: Finished) -> Json:
    """Return the fields that end an Ollama reply: `done`, `done_reason`, counts and durations."""
    reason = "length" if finished.finish_reason == "length" else "stop"
    return {"done": True, "done_reason": reason, **_usage_fields(finished.usage)}


def _usage_fields(used: Usage) -> Json:
    """Return a reply's token counts and durations under Ollama's names, in nanoseconds for time."""
    spans_ms = {
        "total_duration": used.queue_ms + used.prefill_ms + used.decode_ms,
        "load_duration": used.queue_ms,  # the wait for a lane, which includes any loading
        "prompt_eval_duration": used.prefill_ms,
        "eval_duration": used.decode_ms,
    }
    spans_ns = {name: max(1, round(ms * 1e6)) for name, ms in spans_ms.items()}  # clients divide
    return spans_ns | {"prompt_eval_count": used.prompt_tokens, "eval_count": used.generated_tokens}
