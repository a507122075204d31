"""A reply is written as llama-server's, and ends early where an editor's limits say so."""

import re
import time
from collections.abc import Iterator

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer, Finished
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.llama_server.requests import LlamaRequest
from laneway_daemon.doors.http.openai.errors import openai_error
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.segments import chunk_of
from laneway_daemon.doors.http.translation.writers import DATA_EVENTS, Framing, Writer

_STOP_TYPES = {"eos": "eos", "stop_token": "eos", "stop_string": "word"}
_AFTER_NEWLINE = re.compile(r"(?<=\n)")


class LineLimits:
    """This passes a reply's text on until a line is indented too little, or time is up.

    The first line goes on from the prompt, so its indentation does not count. Nor does a blank
    line's.
    """

    def __init__(self, least_indent: int, longest_ms: float) -> None:
        self.has_ended = False
        self._least_indent, self._longest_s = least_indent, longest_ms / 1000
        self._began_s: float | None = None
        self._indent: str | None = None  # held back, until the line shows what it is

    def feed(self, text: str, now_s: float) -> str:
        """Take more of the reply, and return what may be sent."""
        self._began_s, passed = now_s if self._began_s is None else self._began_s, ""
        is_late = 0 < self._longest_s < now_s - self._began_s
        for piece in filter(None, _AFTER_NEWLINE.split(text)):
            if self.has_ended:
                break
            if self._indent is not None:
                piece = self._indent + piece
                if not (rest := piece.lstrip(" \t")):
                    self._indent = piece
                    continue
                if rest.strip() and len(piece) - len(rest) < self._least_indent:
                    self.has_ended = True
                    break
            passed += piece
            ends_line = piece.endswith("\n")
            self._indent = "" if ends_line and self._least_indent > 0 else None
            self.has_ended = ends_line and is_late
        return passed

    def finish(self) -> str:
        """Return the white space that was held back when the reply ended by itself."""
        return "" if self.has_ended else self._indent or ""


class LlamaWriter(Writer):
    """This formats a reply to /infill or /completion, whole or as events."""

    framing = Framing(DATA_EVENTS.content_type, DATA_EVENTS.frame)

    def __init__(self, asked: LlamaRequest, queue: AnswerQueue) -> None:
        self._asked, self._queue = asked, queue
        self._limits = LineLimits(asked.body.n_indent, asked.body.t_max_predict_ms)
        self._watched: list[Json] = []

    def events(self, answer: Answer) -> Iterator[Json]:
        """Yield an event with an answer's text, if it has any, and a last one at the end."""
        text = self._limits.feed(chunk_of(answer).text, time.monotonic())
        if isinstance(answer, Finished):
            text += self._limits.finish()
        elif self._limits.has_ended:
            self._queue.cancel()
        if text and not self._asked.only_warms:
            yield {"content": text, "stop": False}
        if isinstance(answer, Finished):
            ending = self._ending(answer)
            yield self._chosen(ending) if self._asked.body.stream else ending

    def failure(self, error: Error) -> Json:
        """Return the event that reports an error."""
        return openai_error(error)

    def watch(self, answers: list[Answer]) -> None:
        """Apply the limits to answers as they come."""
        self._watched += (event for answer in answers for event in self.events(answer))

    def whole(self, answers: list[Answer]) -> Json:
        """Return the last event, with all the text."""
        content = "".join(event["content"] for event in self._watched)
        return self._chosen(self._watched[-1] | {"content": content})

    def _ending(self, finished: Finished) -> Json:
        """Return the last event, with why the reply ended and what it used."""
        used, is_cut = finished.usage, self._limits.has_ended or self._asked.only_warms
        predicted = 0 if self._asked.only_warms else used.generated_tokens
        return {
            "content": "",
            "stop": True,
            "model": self._asked.body.model,
            "stop_type": "limit" if is_cut else _STOP_TYPES.get(finished.finish_reason, "limit"),
            "stopping_word": finished.stop_string or "",
            "truncated": bool(self._queue.tickets[0].dropped_messages),
            "tokens_predicted": predicted,
            "tokens_evaluated": used.prompt_tokens,
            "tokens_cached": used.prompt_tokens + predicted,  # which the cache has from now on
            "timings": {
                "cache_n": used.cached_tokens,
                **_timings("prompt", used.prompt_tokens - used.cached_tokens, used.prefill_ms),
                **_timings("predicted", predicted, used.decode_ms),
            },
        }

    def _chosen(self, fields: Json) -> Json:
        """Return only the `response_fields`, such as timings/prompt_n, if any are named."""
        nested = {f"timings/{name}": value for name, value in fields["timings"].items()} | fields
        wanted = self._asked.body.response_fields
        return {name: nested[name] for name in wanted if name in nested} if wanted else fields


def _timings(stage: str, tokens: int, ms: float) -> Json:
    """Return a stage's count, time and rates."""
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": ms,
        f"{stage}_per_token_ms": ms / tokens if tokens else 0.0,
        f"{stage}_per_second": 1000 * tokens / ms if ms else 0.0,
    }
