"""The messages that a daemon sends to a client. docs/protocol.md is their reference."""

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
    protocol: int
    version: str
    frame_limit_bytes: int


class Goodbye(Struct, tag="goodbye"):
    """The daemon is closing this connection because of what it sent."""

    code: str
    message: str


class Answer(Struct, omit_defaults=True):
    id: int


class Started(Answer, tag="started"):
    ticket: Ticket


class LogitsRing(Answer, tag="logits_ring"):
    """Comes with a read-only descriptor. Later chunks refer to this ring."""

    shape: RingShape


class Steering(Struct, omit_defaults=True):
    """What a controller adds to a chunk. The branch is made and cut before the chunk is added."""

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
    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] = []
    logits: list[RingRef] = []
    prompt_logprobs: list[TokenLogprob] = []  # all in a reply's first chunk
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    steering: Steering | None = None

    def extend(self, later: "Chunk") -> None:
        """Without the references to logits, which do not last."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        for piece in later.tool_calls:
            self.add_call(piece)

    def add_call(self, piece: ToolCallDelta) -> None:
        """Joins the pieces of one call, so a whole reply has one for each."""
        if self.tool_calls and (last := self.tool_calls[-1]).index == piece.index:
            self.tool_calls[-1] = replace(last, arguments=last.arguments + piece.arguments)
        else:
            self.tool_calls.append(piece)


class Finished(Answer, tag="finished"):
    """Holds the last chunk, so that a client never has the end of a reply without knowing it."""

    last: Chunk
    finish_reason: FinishReason
    usage: Usage
    resources: Resources
    stop_string: str | None = None  # the one that ended it
    branch: int = 0  # the one that ended last, under a controller


class Failed(Answer, tag="failed"):
    """The last answer to a request that ended in an error."""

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
    logprobs: list[float]


class Tokens(Answer, tag="tokens"):
    tokens: list[int]


class TokenCount(Answer, tag="token_count"):
    count: int


class Text(Answer, tag="text"):
    text: str


class Vocabulary(Answer, tag="vocabulary"):
    spellings: list[bytes]  # of each token, a control token too


class StatusReport(Answer, tag="status"):
    status: Status


class Names(Answer, tag="names"):
    names: list[str]


class History(Answer, tag="history"):
    messages: list[Message]


class Uploaded(Answer, tag="uploaded"):
    received: int  # bytes; the next piece starts here


class Done(Answer, tag="done"):
    pass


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
    """Every request gets exactly one last answer."""
    return not isinstance(answer, Started | LogitsRing | Chunk)
