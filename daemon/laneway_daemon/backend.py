"""Front doors reach a daemon or a cluster only through the interfaces defined here."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from laneway_abi.errors import Error, Unavailable
from laneway_abi.model_spec import ModelSpec
from laneway_abi.protocol.answers import Answer, Chunk, Failed, Finished
from laneway_abi.protocol.records import Resources, Status, Usage
from laneway_abi.protocol.requests import Call, StreamRequest
from laneway_daemon.observe.updates import Update

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """A caller is the sender of a request, as a front door has identified them."""

    owner: str  # of conversations and cached prefixes, such as "uid:1000"
    client: Hashable  # lanes are shared fairly among these
    tenant: str = ""  # a part of the owner, with cached prefixes of its own


class Sink(Protocol):
    """A sink is the function through which a request's answers return to its front door."""

    def __call__(self, answer: Answer, fds: Sequence[int] = (), /) -> None:
        """Take one answer, which never comes during `submit`. The descriptors are only lent."""


class Handle(Protocol):
    """A handle lets a front door act on a request that it has submitted."""

    def cancel(self) -> None:
        """Stop the request's work. Its last answer still follows."""

    def pause(self, paused: bool) -> None:
        """Stop generating while the client is not reading, or go on again."""

    def release_rows(self, count: int) -> None:
        """Record that the client has finished with the logits of the first `count` tokens."""

    def spell(self, token: int) -> bytes:
        """Return a token's bytes. It may be called once the request has been admitted."""


class Backend(Protocol):
    """A backend answers the requests that come through the doors. It is a daemon or a cluster."""

    models: Sequence[ModelSpec]

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        """Start on a request, or raise if no more are taken. A later failure goes to `sink`."""

    async def status(self) -> Status:
        """Return the state of the models, workers and lanes."""

    async def render_metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""

    def watch_lanes(self) -> AsyncGenerator[Update]:
        """Yield the state of the lanes now, and then each change to it until shutdown."""


def last_answer(request_id: int, task: asyncio.Task[Answer]) -> Answer:
    """Return the answer that ends a request, whether its task returned, raised or was cancelled."""
    if task.cancelled():
        return Finished(request_id, Chunk(request_id, "", []), "cancelled", Usage(), Resources())
    if not (error := task.exception()):
        return task.result()
    return Failed.from_error(request_id, reportable(error))


def reportable(error: BaseException) -> Error:
    """Return an error that a client may be told. An unexpected one is logged, and not passed on."""
    if isinstance(error, Error):
        return error
    log.error("the daemon met an internal error", exc_info=error)
    return Unavailable("the daemon met an internal error; its log has the details")
