"""A reply is split into consecutive segments, each of reasoning, text or one tool call."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_daemon.doors.http.translation.fields import Json

Kind = Literal["reasoning", "text", "call"]


def chunk_of(answer: Answer) -> Chunk:
    """Return a `Chunk` answer itself, or the final chunk inside a `Finished` answer."""
    chunk = answer.last if isinstance(answer, Finished) else answer
    assert isinstance(chunk, Chunk)
    return chunk


@dataclass
class ReplySegment:
    """A segment is one part of a reply: unbroken reasoning, unbroken text, or one tool call.

    `Segmenter` makes it, and appends the streamed text to `pieces`. It becomes a content block in
    Anthropic's API, and an output item in OpenAI's Responses.
    """

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # the reply ran out of tokens in it

    @property
    def text(self) -> str:
        """Return the segment's text so far. For a tool call, that is its arguments as JSON."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """Return a tool call's parsed arguments, or None if they are cut short or invalid."""
        try:
            arguments: Json = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return arguments


Change = tuple[Literal["opened", "grew", "closed"], ReplySegment]


class Segmenter:
    """A segmenter splits one streamed reply into `ReplySegment`s of reasoning, text and tool calls.

    A dialect's writer feeds it each answer, and learns which segments opened, grew or closed.
    """

    def __init__(self) -> None:
        self.all: list[ReplySegment] = []
        self.reasoning_tokens = 0  # up to the last that gave reasoning
        self._tokens = 0

    @property
    def has_calls(self) -> bool:
        """Return whether the reply has made a tool call."""
        return any(segment.kind == "call" for segment in self.all)

    def feed(self, answer: Answer) -> Iterator[Change]:
        """Add a `Chunk` or `Finished` answer, and yield a (change, segment) pair for each effect.

        The change is "opened", "grew" or "closed". Segments are changed in place as the iteration
        goes on, so use each one before taking the next pair.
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
            self.all.append(ReplySegment(len(self.all), kind, call_id, name))
            yield "opened", self.all[-1]
        if piece:
            self.all[-1].pieces.append(piece)
            yield "grew", self.all[-1]
