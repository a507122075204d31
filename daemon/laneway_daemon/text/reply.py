"""Turns a reply's tokens into text that is safe to send: whole characters, and no stop string."""

import codecs
import copy
from collections.abc import Sequence

from laneway_abi.protocol.answers import Chunk
from laneway_daemon.text.holding import possible_start
from laneway_daemon.text.reasoning import ReasoningSplitter
from laneway_daemon.text.tool_calls import CallParser


class ReplyText:
    """Its state depends only on the tokens so far, so feeding them again restores it.

    Stop strings apply to the answer's text, and not to reasoning or tool calls.
    """

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        stops: Sequence[str],
        reasoning: ReasoningSplitter | None = None,
        calls: CallParser | None = None,
    ) -> None:
        self.stopped = ""  # the stop string that ended it
        self._token_bytes = token_bytes
        self._stops = stops
        self._reasoning, self._calls = reasoning, calls
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def copy(self) -> "ReplyText":
        """Of one that parses no calls."""
        twin = ReplyText(self._token_bytes, self._stops, copy.copy(self._reasoning))
        twin._decoder.setstate(self._decoder.getstate())
        twin.stopped, twin._held = self.stopped, self._held
        return twin

    def feed(self, token: int, into: Chunk) -> None:
        known = token < len(self._token_bytes)  # a model's vocabulary may be padded
        self._route(self._decoder.decode(self._token_bytes[token] if known else b""), into)

    def finish(self, into: Chunk) -> None:
        self._route(self._decoder.decode(b"", final=True), into)
        if self._reasoning:
            self._add(*self._reasoning.finish(), into)
        if self._calls and not self.stopped:
            into.text += self._release(self._calls.finish())
        into.text += self._held

    def _route(self, text: str, into: Chunk) -> None:
        self._add(*(self._reasoning.feed(text) if self._reasoning else ("", text)), into)

    def _add(self, reasoning: str, answer: str, into: Chunk) -> None:
        if not self.stopped:
            into.reasoning += reasoning
            into.text += self._release(self._calls.feed(answer, into) if self._calls else answer)

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text, self._held = self._held + new, ""
        found = [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if found:  # the first to be complete, so token boundaries make no difference
            end, start = min(found)
            self.stopped = text[start:end]
            return text[:start]
        safe = min(possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]
