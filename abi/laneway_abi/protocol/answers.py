"""A daemon sends these messages to a client. docs/protocol.md is their reference."""

from msgspec import Struct
from msgspec.structs import replace

from laneway_abi.errors import Error, error_for
from laneway_abi.protocol.records import (
    EngineName,
    FinishReason,
    FreedFile,
    Hit,
    ModelDetails,
    ModelSummary,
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
    """The daemon answers a client's `Hello` with this: its versions and its request size limit."""

    protocol: int
    version: str
    frame_limit_bytes: int
    may_manage: bool = False  # whether this client may send a `ManageRequest`


class Goodbye(Struct, tag="goodbye"):
    """The daemon sends this to tell a client which error is making it close the connection."""

    code: str
    message: str


class Answer(Struct, omit_defaults=True):
    """This is the base of the daemon's messages to a client about one request, named by `id`."""

    id: int


class Started(Answer, tag="started"):
    """This first answer to a `StreamRequest` says that it was admitted, and gives its ticket.

    The client keeps the ticket, to resume the reply if the daemon dies.
    """

    ticket: Ticket


class LogitsRing(Answer, tag="logits_ring"):
    """This answer announces the ring that later chunks' logits are in.

    It comes with a read-only descriptor of the ring's memory.
    """

    shape: RingShape


class Steering(Struct, omit_defaults=True):
    """This part of a `Chunk` says which fork of the reply it is for, and what a controller did.

    The client first copies the branch from `parent`, if there is one, and removes the tokens and
    characters that were taken back. It then appends the chunk.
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
    """This answer streams the next tokens of a reply, with their text, reasoning and tool calls.

    The text may lag the tokens, since it is held back until it is safe to show.
    """

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] = []
    logits: list[RingRef] = []
    prompt_logprobs: list[TokenLogprob] = []  # all in a reply's first chunk
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    steering: Steering | None = None

    def extend(self, later: "Chunk") -> None:
        """Append a later chunk's text, tokens, log-probabilities and tool calls to this one.

        Its `steering` is left out, and so are its references to logits, which do not last.
        """
        self.text += later.text
        self.reasoning += later.reasoning
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        for piece in later.tool_calls:
            self.add_call(piece)

    def add_call(self, piece: ToolCallDelta) -> None:
        """Append a fragment of a tool call, merged into the last one if it has that `index`."""
        if self.tool_calls and (last := self.tool_calls[-1]).index == piece.index:
            self.tool_calls[-1] = replace(last, arguments=last.arguments + piece.arguments)
        else:
            self.tool_calls.append(piece)


class Finished(Answer, tag="finished"):
    """This last answer to a `StreamRequest` says why the reply ended and what it used.

    It holds the last `Chunk`, so that a client never has the end of a reply without knowing it.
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
    """This answer to `Score` gives the log-probability of each prompt token after the first."""

    logprobs: list[float]


class Vectors(Answer, tag="vectors"):
    """This answer to `Embed` gives the inputs' vectors in order, as little-endian float32."""

    values: bytes
    width: int
    prompt_tokens: int  # of all the inputs


class Hits(Answer, tag="hits"):
    """This answer to `Rerank` gives the documents' scores, the best first."""

    hits: list[Hit]
    prompt_tokens: int  # of all the pairs


class Models(Answer, tag="models"):
    """This answer to `ListModels` describes the daemon's models, in the operator's order."""

    models: list[ModelSummary]
    unserved: list[str] = []  # with `offers`, the library's names that this daemon does not serve


class Details(Answer, tag="details"):
    """This answer to `ShowModel` describes one model."""

    model: ModelDetails


class Progress(Answer, tag="progress"):
    """This says how far one stage of a `PullModel` has come. With no `total`, it is a remark."""

    status: str
    done: int = 0  # bytes
    total: int = 0


class Pulled(Answer, tag="pulled"):
    """This last answer to `PullModel` says how the model will run, and under which name."""

    name: str
    served: bool  # False if this daemon does not serve the library
    engine: EngineName
    engine_reason: str
    weights: str  # as `--weights` names it, or "GGUF"
    path: str  # of the weights that the engine maps


class Stopped(Answer, tag="stopped"):
    """This answer to `StopModel` says how many open requests still keep the model loaded."""

    open_requests: int


class Freed(Answer, tag="freed"):
    """This answer to `RemoveModel` or `Prune` lists the files that were deleted."""

    files: list[FreedFile]


class Tokens(Answer, tag="tokens"):
    """This answer to `Tokenize` gives the text's token ids."""

    tokens: list[int]


class TokenCount(Answer, tag="token_count"):
    """This answer to `CountTokens` gives the number of tokens in the chat's prompt."""

    count: int


class Text(Answer, tag="text"):
    """This answer to `Detokenize` or `RenderChat` gives the text."""

    text: str


class Vocabulary(Answer, tag="vocabulary"):
    """This answer to `GetVocabulary` gives the bytes of every token of a model, in order of id."""

    spellings: list[bytes]  # of each token, a control token too


class StatusReport(Answer, tag="status"):
    """This answer to `GetStatus` carries the daemon's `Status`."""

    status: Status


class Names(Answer, tag="names"):
    """This answer to `ListConversations` lists the names of the caller's stored conversations."""

    names: list[str]


class History(Answer, tag="history"):
    """This answer to `GetHistory` gives a stored conversation's messages, in order."""

    messages: list[Message]


class Uploaded(Answer, tag="uploaded"):
    """This answer to `UploadController` says how many bytes of the module the daemon now has."""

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
    | Vectors
    | Hits
    | Models
    | Details
    | Progress
    | Pulled
    | Stopped
    | Freed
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
    return not isinstance(answer, Started | LogitsRing | Chunk | Progress)
