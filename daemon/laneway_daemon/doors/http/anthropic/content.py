"""The content blocks of an Anthropic message are translated into Laneway's `Message`s."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.requests import Message, TextPart, join_parts
from laneway_daemon.doors.http.translation.chats import note_for_unreadable, past_call
from laneway_daemon.doors.http.translation.fields import Json


class _Text(Struct, tag="text"):
    """This is a `text` content block, in an Anthropic message or in a tool's result."""

    text: str


class _Thinking(Struct, tag="thinking"):
    """This is a `thinking` content block, with the reasoning of an earlier reply."""

    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """This is a `redacted_thinking` content block, which is accepted and then skipped.

    Only Anthropic's server can read the reasoning in it.
    """


class _ToolUse(Struct, tag="tool_use"):
    """This is a `tool_use` content block, with a tool call from an earlier reply."""

    id: str
    name: str
    input: Json


class _ToolReference(Struct, tag="tool_reference"):
    """This is a `tool_reference` in a tool's result, which names a tool that a search found.

    A tool marked `defer_loading` is offered to the model once such a reference names it.
    """

    tool_name: str

    @property
    def text(self) -> str:
        """Return the sentence that tells the model about the tool."""
        return f"The tool {self.tool_name} can now be called."


class _Image(Struct, tag="image"):
    """This is an `image` in a tool's result, of which the model is only told."""

    @property
    def text(self) -> str:
        """Return the note that stands for it."""
        return note_for_unreadable(self.__struct_config__.tag)


class _Document(_Image, tag="document"):
    """This is a `document` in a tool's result, such as a PDF."""


_ResultPart = _Text | _ToolReference | _Image | _Document


class _ToolResult(Struct, tag="tool_result"):
    """This is a `tool_result` content block: the output of the tool call `tool_use_id`."""

    tool_use_id: str
    content: str | list[_ResultPart] | None = None
    is_error: bool | None = None

    @property
    def parts(self) -> list[_ResultPart]:
        """Return the content as a list of parts, even if it was given as a string."""
        return [_Text(self.content)] if isinstance(self.content, str) else self.content or []


_ContentBlock = _Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class InputMessage(Struct):
    """This is one of the `messages` of Anthropic's /v1/messages: a role and its content blocks.

    `to_socket_messages` translates it into Laneway's `Message`s.
    """

    role: Literal["system", "user", "assistant"]
    content: str | list[_ContentBlock]

    @property
    def blocks(self) -> list[_ContentBlock]:
        """Return the content as a list of content blocks, even if it was given as a string."""
        return [_Text(self.content)] if isinstance(self.content, str) else self.content


def to_socket_messages(message: InputMessage) -> Iterator[Message]:
    """Yield an Anthropic message as `Message`s: one for each tool result, then one for the rest.

    That last one is left out if the message holds only tool results.
    """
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
    """Return the names of the tools in every `tool_reference` of the messages' tool results."""
    return {
        part.tool_name
        for message in messages
        for block in message.blocks
        if isinstance(block, _ToolResult)
        for part in block.parts
        if isinstance(part, _ToolReference)
    }
