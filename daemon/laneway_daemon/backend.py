"""Front doors reach a daemon or a cluster only through the interfaces defined here."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from laneway_abi.errors import Error, Unavailable
from laneway_abi.protocol.answers import Answer, Chunk, Failed, Finished
from laneway_abi.protocol.records import ModelKind, Resources, Status, Usage
from laneway_abi.protocol.requests import Call, StreamRequest
from laneway_daemon.models import ModelSet
from laneway_daemon.observe.updates import Update

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """A front door builds this to tell `Backend.submit` who sent a request.

    It decides whose conversations and cached prefixes the request may use, and whose fair share of
    the lanes it counts against.
    """

    owner: str  # of conversations and cached prefixes, such as "uid:1000"
    client: Hashable  # lanes are shared fairly among these
    tenant: str = ""  # a part of the owner, with cached prefixes of its own
    may_manage: bool = False  # it may pull and remove models


class Sink(Protocol):
    """A front door gives this callback to `Backend.submit`, to receive a request's answers."""

    def __call__(self, answer: Answer, fds: Sequence[int] = (), /) -> None:
        """Deliver one answer to the front door. This is never called during `Backend.submit`.

        The file descriptors in `fds` are only lent, so duplicate any that must outlive the call.
        """


class Handle(Protocol):
    """`Backend.submit` returns this, so that a front door can cancel or pause the request."""

    def cancel(self) -> None:
        """Stop the request's work. Its last answer is still delivered to its `Sink`."""

    def pause(self, paused: bool) -> None:
        """Suspend generation if `paused`, because the client is not reading, or else resume it."""

    def release_rows(self, count: int) -> None:
        """Record that the client has read the logits of the first `count` generated tokens.

        That frees their slots in the logits ring, so a job that was waiting for room can go on.
        """

    def spell(self, token: int) -> bytes:
        """Return a token id's bytes in the request's model, once the request has been admitted."""


class Backend(Protocol):
    """Front doors submit requests to this interface, and read status and metrics from it.

    `Service` implements it for one daemon, and `ClusterBackend` for a cluster.
    """

    @property
    def models(self) -> ModelSet:
        """Return the models that are served now."""

    async def kinds(self, wait: bool) -> Mapping[str, ModelKind | None]:
        """Return each model's kind or None by its name, with `wait` after any downloads."""

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        """Start a request in the background, and return the `Handle` that controls it.

        Raise at once if the backend takes no more requests. All answers, including a later failure,
        go to `sink`.
        """

    async def status(self) -> Status:
        """Return the state of the models, workers and lanes."""

    async def render_metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""

    def watch_lanes(self) -> AsyncGenerator[Update]:
        """Yield the state of the lanes now, and then each change to it until shutdown."""


def last_answer(request_id: int, task: asyncio.Task[Answer]) -> Answer:
    """Turn a request's completed asyncio task into the answer that ends the request.

    That is the task's result, a `Failed` if it raised, or an empty `Finished` with the reason
    "cancelled" if it was cancelled.
    """
    if task.cancelled():
        return Finished(request_id, Chunk(request_id, "", []), "cancelled", Usage(), Resources())
    if not (error := task.exception()):
        return task.result()
    return Failed.from_error(request_id, reportable(error))


def reportable(error: BaseException) -> Error:
    """Return a Laneway `Error` as it is, or log any other and return a generic `Unavailable`."""
    if isinstance(error, Error):
        return error
    log.error("the daemon met an internal error", exc_info=error)
    return Unavailable("the daemon met an internal error; its log has the details")
