"""A stream gives its caller deltas and a result, and keeps the state from which it can resume."""

import datetime
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from laneway._branches import Branch, Branches
from laneway_abi.errors import Error
from laneway_abi.protocol.answers import (
    Answer,
    Chunk,
    Failed,
    Finished,
    LogitsRing,
    Started,
    Steering,
)
from laneway_abi.protocol.records import (
    FinishReason,
    Resources,
    StorageWrite,
    TokenLogprob,
    ToolCallDelta,
    Usage,
)
from laneway_abi.protocol.requests import (
    Function,
    Message,
    Request,
    StreamRequest,
    Ticket,
    ToolCall,
)
from laneway_abi.protocol.resume import ResumeState

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from laneway_abi.shared_memory.rings import RingReader

_CONTROLLER_FIELDS = [name for name in Steering.__struct_fields__ if name != "mark"]


@dataclass(frozen=True)
class Delta:
    """A stream yields one of these for each new part of a reply: text, tokens or tool calls.

    The text is whole characters, and may lag the tokens. `logprobs` and `logits` are None unless
    the request asked for them.
    """

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None
    logits: "NDArray[np.float32] | None" = field(default=None, compare=False)
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    # Under a controller, the branch is first made and cut as these say:
    branch: int = 0
    parent: int | None = None  # it starts here, as a copy of that branch
    backtrack: int = 0  # tokens to take off its reply
    erased: int = 0  # characters to take off its text
    erased_reasoning: int = 0
    log: str = ""
    writes: list[StorageWrite] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # on a branch's last delta


@dataclass(frozen=True)
class Result:
    """`Stream.result` returns this whole reply, with its seed, finish reason and token counts."""

    text: str
    tokens: list[int]
    seed: int | None  # None only if it was cancelled before the daemon drew one
    finish_reason: FinishReason
    usage: Usage
    resources: Resources
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # Under a controller:
    branch: int = 0  # the one that ended last, whose reply this is
    branches: list[Branch] = field(default_factory=list)  # by number
    storage: dict[str, bytes] = field(default_factory=dict)
    # The date that a chat template saw. Give it as an option to get this reply on another day.
    date: datetime.date | None = None
    dropped_messages: int = 0  # the oldest, under the option `truncate`

    @property
    def message(self) -> dict[str, Any]:
        """Return the reply as an assistant's message, to append to the next `chat`'s messages."""
        calls, reasoning = self.tool_calls or None, self.reasoning or None
        turn = Message("assistant", self.text, tool_calls=calls, reasoning=reasoning)
        return dict(to_builtins(turn))


class PendingRequest:
    """This tracks a request that a `Connection` has sent, until `outcome` has its answer or error.

    It does no I/O, and the connection's lock guards it.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.outcome: Answer | Error | None = None
        self.cancelled = False
        self.waiters: list[Callable[[], None]] = []

    def accept(self, answer: Answer, take_fd: Callable[[], int]) -> None:
        """Store the daemon's answer as `outcome`, or the error if it is `Failed`.

        `take_fd` is for `PendingStream`, and gives a file descriptor that came with the answer.
        """
        self.outcome = answer.to_error() if isinstance(answer, Failed) else answer

    def answer(self) -> Answer | None:
        """Return the last answer, or None while there is none. Raise the error if it failed."""
        if isinstance(self.outcome, Error):
            raise self.outcome
        return self.outcome

    def next_request(self) -> Request:
        """Return the request to send to the next daemon, after the connection was lost."""
        return self.request

    def abandon(self, error: Error) -> None:
        """End the request with an error, since no daemon will answer it."""
        self.outcome = error


class PendingStream(PendingRequest):
    """This tracks a streamed request, and queues its chunks until the caller takes them as deltas.

    It also keeps the whole reply so far, to build the `Result` and to resume on another daemon.
    """

    request: StreamRequest

    def __init__(self, request: StreamRequest) -> None:
        super().__init__(request)
        self.unread: deque[tuple[Chunk, RingReader | None]] = deque()
        self.tokens_read = 0
        self._ring: RingReader | None = None
        self._received = ResumeState(request)
        self._branches = Branches()

    @property
    def ticket(self) -> Ticket | None:
        """Return the ticket that the daemon issued, or None until it has admitted the request."""
        return self._received.ticket

    def accept(self, answer: Answer, take_fd: Callable[[], int]) -> None:
        """Record one answer: `Started`, `LogitsRing`, `Chunk`, or the one that ends the stream."""
        match answer:
            case Started():
                self._received.record(answer)
            case LogitsRing():
                self._ring = _open_logits_ring(answer, take_fd())
            case Chunk():
                self._add_chunk(answer)
            case _:
                if isinstance(answer, Finished):
                    self._add_chunk(answer.last)
                super().accept(answer, take_fd)
                self._ring = None

    def next_request(self) -> Request:
        """Return the request that resumes this stream on the next daemon."""
        return self._received.next_request()

    def abandon(self, error: Error) -> None:
        """End the stream with an error, since no daemon will answer it.

        A stream that the caller cancelled instead finishes as "cancelled", with the reply so far.
        """
        self.outcome, self._ring = error, None
        if self.cancelled:
            ticket, nothing = self.ticket, Chunk(self.request.id, "", [])
            usage = (
                Usage(
                    len(ticket.prompt),
                    ticket.prompt_characters,
                    0,
                    len(self._received.reply.tokens),
                )
                if ticket
                else Usage()
            )
            self.outcome = Finished(nothing.id, nothing, "cancelled", usage, Resources())

    def take(self, *, with_logits: bool) -> Delta:
        """Remove the oldest unread chunk, and return it as a `Delta`.

        With `with_logits`, any logits are copied out of their ring. Otherwise they are skipped.
        """
        chunk, ring = self.unread.popleft()
        self.tokens_read += len(chunk.tokens)
        logprobs = None if self.request.options.logprobs is None else chunk.logprobs
        logits = ring.read_rows(chunk.logits) if ring and with_logits else None
        from_controller = {
            name: getattr(chunk.steering, name) for name in _CONTROLLER_FIELDS if chunk.steering
        }
        return Delta(
            chunk.text,
            chunk.tokens,
            logprobs,
            logits,
            chunk.reasoning,
            chunk.tool_calls,
            **from_controller,
        )

    def exhausted(self) -> bool:
        """Return whether the stream has ended and every delta was taken.

        If so and it failed, raise its error instead.
        """
        return self.outcome is not None and not self.unread and self.answer() is not None

    def result(self) -> Result:
        """Return the whole reply. The stream must have finished without an error."""
        assert isinstance(self.outcome, Finished)
        options = self.request.options
        branches = self._branches.all if options.controller else {}
        reply = branches.get(self.outcome.branch, self._received.reply)
        return Result(
            reply.text,
            list(reply.tokens),
            self.ticket.seed if self.ticket else options.seed,
            self.outcome.finish_reason,
            self.outcome.usage,
            self.outcome.resources,
            None if options.logprobs is None else list(self._received.reply.logprobs),
            list(self._received.reply.prompt_logprobs) if options.prompt_logprobs else None,
            reply.reasoning,
            [
                ToolCall(Function(c.name, c.arguments), c.id)
                for c in self._received.reply.tool_calls
            ],
            self.outcome.branch,
            list(branches.values()),
            self._branches.storage,
            self.ticket.date if self.ticket else options.date,
            self.ticket.dropped_messages if self.ticket else 0,
        )

    def _add_chunk(self, chunk: Chunk) -> None:
        """Add a chunk to the whole reply, and queue it for the caller unless it is empty."""
        self._received.record(chunk)
        if chunk.steering:
            self._branches.add(chunk, chunk.steering)
        if chunk.steering or chunk.text or chunk.tokens or chunk.reasoning or chunk.tool_calls:
            self.unread.append((chunk, self._ring))


def as_dicts(messages: list[Message]) -> list[dict[str, str]]:
    """Return a conversation's messages as the dicts that `chat` takes."""
    return [{"role": message.role, "content": message.text} for message in messages]


def _open_logits_ring(announcement: LogitsRing, fd: int) -> "RingReader":
    """Map a ring of logits for reading, and close its descriptor.

    The imports are here, so that only a stream that asks for logits loads NumPy.
    """
    from laneway_abi.shared_memory.regions import Region
    from laneway_abi.shared_memory.rings import RingReader

    try:
        return RingReader(announcement.shape, Region.shared(fd, writable=False))
    finally:
        os.close(fd)
