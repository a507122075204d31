"""Reads Anthropic's messages, whose content is a list of blocks."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.requests import Message, TextPart, join_parts
from laneway_daemon.doors.http.translation.chats import past_call
from laneway_daemon.doors.http.translation.fields import Json


class _Text(Struct, tag="text"):
    text: str


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """Only the server that wrote it can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolReference(Struct, tag="tool_reference"):
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _ToolReference] | None = None
    is_error: bool | None = None

    @property
    def parts(self) -> list[_Text | _ToolReference]:
        return [_Text(self.content)] if isinstance(self.content, str) else self.content or []


_Block = _Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class Entry(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    @property
    def blocks(self) -> list[_Block]:
        return [_Text(self.content)] if isinstance(self.content, str) else self.content


def entry_messages(entry: Entry) -> Iterator[Message]:
    """Each tool's result is a message of its own, before the rest."""
    results = [block for block in entry.blocks if isinstance(block, _ToolResult)]
    for result in results:
        text = "Error: " * bool(result.is_error) + join_parts(part.text for part in result.parts)
        yield Message("tool", text, tool_call_id=result.tool_use_id)
    if not results or len(results) < len(entry.blocks):
        yield Message(
            entry.role,
            [TextPart("text", block.text) for block in entry.blocks if isinstance(block, _Text)],
            tool_calls=[
                past_call(block.id, block.name, block.input)
                for block in entry.blocks
                if isinstance(block, _ToolUse)
            ],
            reasoning=join_parts(b.thinking for b in entry.blocks if isinstance(b, _Thinking)),
        )


def referenced_tools(entries: list[Entry]) -> set[str]:
    return {
        part.tool_name
        for entry in entries
        for block in entry.blocks
        if isinstance(block, _ToolResult)
        for part in block.parts
        if isinstance(part, _ToolReference)
    }
