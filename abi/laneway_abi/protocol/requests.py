"""The messages that a client sends to a daemon. docs/protocol.md is their reference."""

import datetime
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from laneway_abi.protocol.options import ControllerId, Count, Options, Priority, TokenId

MAX_TOKENS = 2**20  # in a list; with these, no frame holds up the daemon's loop for long
MAX_MESSAGES = 4096
MAX_PARTS = 256

TokenList = Annotated[list[TokenId], Meta(max_length=MAX_TOKENS)]
Prompt = str | TokenList
Name = Annotated[str, Meta(min_length=1, max_length=200)]
Label = Annotated[str, Meta(max_length=200)]


class Hello(Struct, tag="hello"):
    """A proxy names whom each connection is for. That only ever divides up its own user."""

    protocol: int
    tenant: Label = ""  # has a prefix cache of its own
    client: Label = ""  # connections that name the same one count as one, for fairness


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str


def join_parts(texts: Iterable[str]) -> str:
    """Join the parts of one message, each on a line of its own, as llama.cpp and vLLM do."""
    return "\n".join(filter(None, texts))


def join_paragraphs(texts: Iterable[str | None]) -> str:
    """Join the texts of several messages that become one, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


class Function(Struct, frozen=True):
    name: str
    arguments: str  # JSON


class ToolCall(Struct, frozen=True):
    function: Function
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Meta(max_length=MAX_PARTS)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MAX_PARTS)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return join_parts(part.text for part in self.content)
        return self.content or ""


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class Ticket(Struct, frozen=True):
    """What a daemon resolved for a request. With it, any daemon of that fingerprint can go on."""

    fingerprint: str
    prompt: TokenList
    prompt_characters: Count
    seed: Count
    max_tokens: Count
    revision: Count = 0  # of the conversation, for a turn
    date: datetime.date | None = None  # that the template saw; older clients and turns lack it


class Resume(Struct, frozen=True):
    ticket: Ticket
    reply: TokenList
    characters: Count  # of text delivered
    reasoning_characters: Count = 0
    mark: Count = 0  # of the last chunk, under a controller; `reply` is then empty


class Request(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The client picks `id`, and every answer repeats it."""

    id: Count


class StreamRequest(Request, kw_only=True):
    options: Options = Options()
    resume: Resume | None = None


class Generate(StreamRequest, tag="generate"):
    prompt: Prompt


class Chat(StreamRequest, tag="chat"):
    messages: Messages


class Turn(StreamRequest, tag="turn"):
    conversation: Name
    turn_id: Name
    message: str


class Cancel(Request, tag="cancel"):
    pass


class ReleaseRows(Request, tag="release_rows"):
    """The client has finished with the logits of the reply's first `count` tokens."""

    count: Count


class Score(Request, tag="score"):
    prompt: Prompt
    model: str | None = None
    priority: Priority = "normal"


class Tokenize(Request, tag="tokenize"):
    text: str
    model: str | None = None


class CountTokens(Request, tag="count_tokens"):
    """Of the prompt that a chat would have, even if that is over the context."""

    messages: Messages
    options: Options = Options()


class Detokenize(Request, tag="detokenize"):
    tokens: TokenList
    model: str | None = None


class GetVocabulary(Request, tag="vocabulary"):
    model: str | None = None


class GetStatus(Request, tag="status"):
    pass


class UploadController(Request, tag="upload_controller"):
    """One piece of a module."""

    controller: ControllerId
    size: Count
    offset: Count
    data: bytes


class ListConversations(Request, tag="list_conversations"):
    pass


class ConversationRequest(Request):
    conversation: Name


class OpenConversation(ConversationRequest, tag="open_conversation"):
    system: str | None = None


class GetHistory(ConversationRequest, tag="history"):
    pass


class ForkConversation(ConversationRequest, tag="fork_conversation"):
    target: Name
    fork_id: Name


class ClearConversation(ConversationRequest, tag="clear_conversation"):
    pass


class DeleteConversation(ConversationRequest, tag="delete_conversation"):
    pass


StoreRequest = (
    ListConversations
    | OpenConversation
    | GetHistory
    | ForkConversation
    | ClearConversation
    | DeleteConversation
)
ModelCall = Score | Tokenize | CountTokens | Detokenize | GetVocabulary
Call = ModelCall | GetStatus | UploadController | StoreRequest
AnyRequest = Generate | Chat | Turn | Cancel | ReleaseRows | Call
