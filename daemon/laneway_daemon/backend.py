"""All that a front door needs of a daemon or a cluster: answers to requests, and a view of it."""

from collections.abc import AsyncGenerator, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from laneway_abi.protocol.answers import Answer
from laneway_abi.protocol.records import Status
from laneway_abi.protocol.requests import Call, StreamRequest
from laneway_daemon.observe.updates import Update


@dataclass(frozen=True)
class Caller:
    owner: str  # of conversations and cached prefixes, such as "uid:1000"
    client: Hashable  # lanes are shared fairly among these
    tenant: str = ""  # a part of the owner, with cached prefixes of its own


class Sink(Protocol):
    def __call__(self, answer: Answer, fds: Sequence[int] = (), /) -> None:
        """Takes each answer, never during `submit`. The descriptors are only lent."""


class Handle(Protocol):
    def cancel(self) -> None:
        """Stops the work. A last answer still follows."""

    def pause(self, paused: bool) -> None:
        """While the client is not reading."""

    def release_rows(self, count: int) -> None: ...

    def spell(self, token: int) -> bytes:
        """A token's own bytes, once the request has been admitted."""


class Backend(Protocol):
    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        """Raises at once if it takes no more requests. Any other failure is an answer."""

    async def status(self) -> Status: ...

    async def render_metrics(self) -> bytes: ...

    def watch_lanes(self) -> AsyncGenerator[Update]:
        """The present at once, or a refusal; then updates as things happen, until shutdown."""
