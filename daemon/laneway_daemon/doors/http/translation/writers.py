"""Each dialect provides a writer of replies, and picks a framing for its streams."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from msgspec.json import encode

from laneway_abi.errors import Error
from laneway_abi.protocol.answers import Answer
from laneway_daemon.doors.http.translation.fields import Json


@dataclass(frozen=True)
class Framing:
    """A framing is the wire format of a streamed response: server-sent events or JSON lines.

    Each `Writer` names one. `frame` encodes an event, `comment` is the keep-alive (empty for none),
    and `end` is sent after the last event.
    """

    content_type: str
    frame: Callable[[Json], bytes]
    comment: bytes = b": waiting\n\n"
    end: bytes = b""


DATA_EVENTS = Framing(
    "text/event-stream", lambda event: b"data: %s\n\n" % encode(event), end=b"data: [DONE]\n\n"
)
NAMED_EVENTS = Framing(
    "text/event-stream",
    lambda event: b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event)),
)
JSON_LINES = Framing("application/x-ndjson", lambda event: encode(event) + b"\n", comment=b"")


class Writer(ABC):
    """A writer formats the Backend's answers to one HTTP request as the JSON of one dialect.

    A stream uses `opening`, then `events` for each answer, and `failure` on an error. A response
    that is not streamed uses `watch` and `whole`.
    """

    framing: ClassVar[Framing]

    def opening(self) -> Iterable[Json]:
        """Return the events to send before the first token. By default there are none."""
        return ()

    def heartbeat(self) -> Iterable[Json]:
        """Return the events to send during a silence, for clients whose timers ignore comments."""
        return ()

    @abstractmethod
    def events(self, answer: Answer) -> Iterable[Json]:
        """Return the events to stream for one `Chunk` or `Finished` answer."""

    @abstractmethod
    def failure(self, error: Error) -> Json:
        """Return the last event of a stream that broke off with an error."""

    def watch(self, answers: list[Answer]) -> None:  # noqa: B027  (few writers end a reply)
        """See the answers of a response that is not streamed as they come, before `whole`."""

    @abstractmethod
    def whole(self, answers: list[Answer]) -> Json:
        """Return the body of a response that is not streamed, from all the answers."""
