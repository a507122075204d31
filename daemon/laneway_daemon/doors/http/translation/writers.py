"""What a dialect provides to write a reply, and the ways in which a stream is framed."""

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
    """Writes the reply to one HTTP request, either as events or whole."""

    framing: ClassVar[Framing]

    def opening(self) -> Iterable[Json]:
        """The events that need not wait for a token."""
        return ()

    @abstractmethod
    def events(self, answer: Answer) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: Error) -> Json:
        """The last event of a stream that broke off."""

    @abstractmethod
    def whole(self, answers: list[Answer]) -> Json: ...
