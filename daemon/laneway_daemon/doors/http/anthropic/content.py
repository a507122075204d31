"""An Anthropic message holds a list of content blocks, which are read as the socket's messages."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.requests import Message, TextPart, join_parts
from laneway_daemon.doors.http.translation.chats import past_call
from laneway_daemon.doors.http.translation.fields import Json


class _Text(Struct, tag="text"):
    """This content block holds text."""

    text: str


class _Thinking(Struct, tag="thinking"):
    """This content block holds the reasoning of an earlier reply."""

    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """This content block holds reasoning that only its own server can read, and is skipped."""


class _ToolUse(Struct, tag="tool_use"):
    """This content block holds a tool call from an earlier reply."""

    id: str
    name: str
    input: Json


class _ToolReference(Struct, tag="tool_reference"):
    """This part of a tool's result names a deferred tool that a search has found."""

    tool_name: str

    @property
    def text(self) -> str:
        """Return the sentence that tells the model about the tool."""
        return f"The tool {self.tool_name} can now be called."


class _ToolResult(Struct, tag="tool_result"):
    """This content block holds the result of a tool call."""

    tool_use_id: str
    content: str | list[_Text | _ToolReference] | None = None
    is_error: bool | None = None

    @property
    def parts(self) -> list[_Text | _ToolReference]:
        """Return the content as a list of parts, even if it was given as a string."""
        return [_Text(self.content)] if isinstance(self.content, str) else self.content or []


_ContentBlock = _Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class InputMessage(Struct):
    """An input message is one of the `messages` in a request's body."""

    role: Literal["system", "user", "assistant"]
    content: str | list[_ContentBlock]

    @property
    def blocks(self) -> list[_ContentBlock]:
        """Return the content as a list of content blocks, even if it was given as a string."""
        return [_Text(self.content)] if isinstance(self.content, str) else self.content


def to_socket_messages(message: InputMessage) -> Iterator[Message]:
    """Yield a message for each tool result in an input message, and then one for the rest."""
    results = [block for block in message.blocks if isinstance(block, _ToolResult)]
    for result in results:
        text = "Error: " * bool(result.is_error) + join_parts(part.text for part in result.parts)
        yield Message("tool", text, tool_call_id=result.tool_use_id)
    if not results or len(results) < len(message.blocks):
        yield Message(
            message.role,
            [TextPart("text", block.text) for block in message.blocks if isinstance(block, _Text)],
            tool_calls=[
                past_call(block.id, block.name, block.input)
                for block in message.blocks
                if isinstance(block, _ToolUse)
            ],
            reasoning=join_parts(b.thinking for b in message.blocks if isinstance(b, _Thinking)),
        )


def referenced_tools(messages: list[InputMessage]) -> set[str]:
    """Return the names of the deferred tools that any tool result has referred to."""
    return {
        part.tool_name
        for message in messages
        for block in message.blocks
        if isinstance(block, _ToolResult)
        for part in block.parts
        if isinstance(part, _ToolReference)
    }
