"""A reply is a row of segments, each of reasoning, text or one tool call."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_daemon.doors.http.translation.fields import Json

Kind = Literal["reasoning", "text", "call"]


def chunk_of(answer: Answer) -> Chunk:
    """Return the chunk that an answer is, or the last chunk that it holds."""
    chunk = answer.last if isinstance(answer, Finished) else answer
    assert isinstance(chunk, Chunk)
    return chunk


@dataclass
class Segment:
    """A segment is an unbroken stretch of reasoning or of text, or one tool call."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # the reply ran out of tokens in it

    @property
    def text(self) -> str:
        """Return all of the segment so far. For a call, that is its arguments as JSON."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """Return a call's parsed arguments, or None if the call was cut inside them."""
        try:
            arguments: Json = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return arguments


Change = tuple[Literal["opened", "grew", "closed"], Segment]


class Segmenter:
    """A segmenter sorts a reply's chunks into segments, and reports each change to them."""

    def __init__(self) -> None:
        self.all: list[Segment] = []
        self.reasoning_tokens = 0  # up to the last that gave reasoning
        self._tokens = 0

    @property
    def has_calls(self) -> bool:
        """Return whether the reply has made a tool call."""
        return any(segment.kind == "call" for segment in self.all)

    def feed(self, answer: Answer) -> Iterator[Change]:
        """Take an answer, and yield each segment that it opens, extends or closes.

        A segment stays as its change left it only until the next change is taken.
        """
        chunk = chunk_of(answer)
        self._tokens += len(chunk.tokens)
        if chunk.reasoning:
            self.reasoning_tokens = self._tokens
            yield from self._add_piece("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._add_piece("text", chunk.text)
        for call in chunk.tool_calls:
            yield from self._add_piece("call", call.arguments, call.id, call.name)
        if isinstance(answer, Finished) and self.all:
            self.all[-1].cut = answer.finish_reason == "length"
            yield "closed", self.all[-1]

    def _add_piece(
        self, kind: Kind, piece: str, call_id: str = "", name: str = ""
    ) -> Iterator[Change]:
        """Add streamed text to the last segment, and yield each change that this makes.

        A new segment is started first if `kind` differs from the last one's, or `call_id` is given.
        """
        if call_id or not self.all or self.all[-1].kind != kind:
            if self.all:
                yield "closed", self.all[-1]
            self.all.append(Segment(len(self.all), kind, call_id, name))
            yield "opened", self.all[-1]
        if piece:
            self.all[-1].pieces.append(piece)
            yield "grew", self.all[-1]
