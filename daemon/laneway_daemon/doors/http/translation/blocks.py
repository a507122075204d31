"""Sees a reply as a row of blocks, each of reasoning, text or one tool call."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from laneway_abi.protocol.answers import Answer, Chunk, Finished
from laneway_daemon.doors.http.translation.fields import Json

Kind = Literal["reasoning", "text", "call"]


def chunk_of(answer: Answer) -> Chunk:
    chunk = answer.last if isinstance(answer, Finished) else answer
    assert isinstance(chunk, Chunk)
    return chunk


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # the reply ran out of tokens in it

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """None for a call that was cut inside them."""
        try:
            arguments: Json = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return arguments


Change = tuple[Literal["opened", "grew", "closed"], Block]


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self.reasoning_tokens = 0  # up to the last that gave reasoning
        self._tokens = 0

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "call" for block in self.all)

    def feed(self, answer: Answer) -> Iterator[Change]:
        """A block is as its change left it only until the next change is taken."""
        chunk = chunk_of(answer)
        self._tokens += len(chunk.tokens)
        if chunk.reasoning:
            self.reasoning_tokens = self._tokens
            yield from self._add("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._add("text", chunk.text)
        for call in chunk.tool_calls:
            yield from self._add("call", call.arguments, call.id, call.name)
        if isinstance(answer, Finished) and self.all:
            self.all[-1].cut = answer.finish_reason == "length"
            yield "closed", self.all[-1]

    def _add(self, kind: Kind, piece: str, call_id: str = "", name: str = "") -> Iterator[Change]:
        if call_id or not self.all or self.all[-1].kind != kind:
            if self.all:
                yield "closed", self.all[-1]
            self.all.append(Block(len(self.all), kind, call_id, name))
            yield "opened", self.all[-1]
        if piece:
            self.all[-1].pieces.append(piece)
            yield "grew", self.all[-1]
