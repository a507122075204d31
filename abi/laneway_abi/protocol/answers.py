"""A daemon sends these messages to a client. docs/protocol.md is their reference."""

from msgspec import Struct
from msgspec.structs import replace

from laneway_abi.errors import Error, error_for
from laneway_abi.protocol.records import (
    FinishReason,
    Resources,
    Status,
    StorageWrite,
    TokenLogprob,
    ToolCallDelta,
    Usage,
)
from laneway_abi.protocol.requests import Message, Ticket
from laneway_abi.shared_memory.references import RingRef, RingShape


class Welcome(Struct, tag="welcome"):
    """The welcome answers a client's hello with the daemon's versions and its limit on a frame."""

    protocol: int
    version: str
    frame_limit_bytes: int


class Goodbye(Struct, tag="goodbye"):
    """A goodbye says that the daemon is closing the connection because of what the client sent."""

    code: str
    message: str


class Answer(Struct, omit_defaults=True):
    """An answer is any message about one request, whose `id` it repeats."""

    id: int


class Started(Answer, tag="started"):
    """This answer says that a stream was admitted, and gives the ticket that can resume it."""

    ticket: Ticket


class LogitsRing(Answer, tag="logits_ring"):
    """This answer announces the ring that later chunks' logits are in.

    It comes with a read-only descriptor of the ring's memory.
    """

    shape: RingShape


class Steering(Struct, omit_defaults=True):
    """The steering is what a controller adds to a chunk: its branch, and what else happened.

    The client first makes and cuts the branch as it says, and then adds the chunk.
    """

    branch: int = 0
    parent: int | None = None  # the branch starts here, as a copy of that one
    backtrack: int = 0  # tokens to take off its reply
    erased: int = 0  # and characters off its text
    erased_reasoning: int = 0
    log: str = ""
    writes: list[StorageWrite] = []
    finish_reason: FinishReason | None = None
    mark: int = 0  # stands for all the chunks so far, in a resume


class Chunk(Answer, tag="chunk"):
    """A chunk is the next piece of a reply: its tokens, and the text that is safe to show."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] = []
    logits: list[RingRef] = []
    prompt_logprobs: list[TokenLogprob] = []  # all in a reply's first chunk
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    steering: Steering | None = None

    def extend(self, later: "Chunk") -> None:
        """Append a later chunk, without its references to logits, which do not last."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        for piece in later.tool_calls:
            self.add_call(piece)

    def add_call(self, piece: ToolCallDelta) -> None:
        """Add a piece of a tool call, joined to the last piece if that is of the same call."""
        if self.tool_calls and (last := self.tool_calls[-1]).index == piece.index:
            self.tool_calls[-1] = replace(last, arguments=last.arguments + piece.arguments)
        else:
            self.tool_calls.append(piece)


class Finished(Answer, tag="finished"):
    """This answer ends a stream, and says why it ended and what it used.

    It holds the last chunk, so that a client never has the end of a reply without knowing it.
    """

    last: Chunk
    finish_reason: FinishReason
    usage: Usage
    resources: Resources
    stop_string: str | None = None  # the one that ended it
    branch: int = 0  # the one that ended last, under a controller


class Failed(Answer, tag="failed"):
    """This is the last answer to a request that ended in an error."""

    code: str
    message: str
    field: str | None = None  # the request's field that is at fault, if one is

    @classmethod
    def from_error(cls, request_id: int, error: Error) -> "Failed":
        """Return the answer that reports this error."""
        return cls(request_id, error.code, str(error), error.field)

    def to_error(self) -> Error:
        """Return the error that this answer reports, ready to be raised."""
        return error_for(self.code, self.message, self.field)


class Scores(Answer, tag="scores"):
    """This answer gives the log-probability of each of a prompt's tokens after the first."""

    logprobs: list[float]


class Tokens(Answer, tag="tokens"):
    """This answer gives the tokens of a text."""

    tokens: list[int]


class TokenCount(Answer, tag="token_count"):
    """This answer gives the number of tokens in a chat's prompt."""

    count: int


class Text(Answer, tag="text"):
    """This answer gives the text of some tokens."""

    text: str


class Vocabulary(Answer, tag="vocabulary"):
    """This answer gives the bytes of every token of a model."""

    spellings: list[bytes]  # of each token, a control token too


class StatusReport(Answer, tag="status"):
    """This answer gives the daemon's status."""

    status: Status


class Names(Answer, tag="names"):
    """This answer lists the names of the caller's conversations."""

    names: list[str]


class History(Answer, tag="history"):
    """This answer gives a conversation's messages."""

    messages: list[Message]


class Uploaded(Answer, tag="uploaded"):
    """This answer says how much of a controller's module the daemon has."""

    received: int  # bytes; the next piece starts here


class Done(Answer, tag="done"):
    """This answer says that a request with nothing to return has succeeded."""


AnyAnswer = (
    Started
    | LogitsRing
    | Chunk
    | Finished
    | Failed
    | Scores
    | Tokens
    | TokenCount
    | Text
    | Vocabulary
    | StatusReport
    | Names
    | History
    | Uploaded
    | Done
)


def is_last(answer: Answer) -> bool:
    """Return whether an answer ends its request. Every request gets exactly one that does."""
    return not isinstance(answer, Started | LogitsRing | Chunk)
