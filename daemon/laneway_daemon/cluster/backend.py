"""A gateway's Backend sends each request to a replica, and on to another if that one dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any, cast

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from laneway_abi.errors import ShuttingDown, Unavailable, Unsupported
from laneway_abi.protocol.answers import Answer, Failed, Models, Vocabulary, is_last
from laneway_abi.protocol.frames import encode
from laneway_abi.protocol.records import ModelKind, Status
from laneway_abi.protocol.requests import Call, GetVocabulary, Hello, ListModels, StreamRequest
from laneway_abi.protocol.resume import ResumeState
from laneway_abi.versions import RELEASE, SOCKET_PROTOCOL
from laneway_daemon.backend import Caller, Handle, Sink, last_answer
from laneway_daemon.cluster.prefixes import prefixes_of
from laneway_daemon.cluster.status import merge_statuses
from laneway_daemon.models import resolve_models
from laneway_daemon.observe.metrics import render_status
from laneway_daemon.observe.updates import Update
from laneway_daemon.settings import Settings

log = logging.getLogger(__name__)

_FIND_REPLICA_S = 60.0  # to wait for a replica to take a request: time for one to restart
_RETRY_S = 0.1
_FRUITLESS_REPLICAS = 4  # if this many in a row die with no answer, the request may be the cause
_STATUS_S = 5.0


class _RelayedRequest:
    """This is the `Handle` that `ClusterBackend.submit` returns for a request sent to a replica.

    It holds the task that relays the answers, and the bytes of each of the model's tokens.
    """

    task: asyncio.Task[Answer]
    spellings: list[bytes]  # once the request has been admitted

    def cancel(self) -> None:
        """Stop relaying, which also stops the replica's work."""
        self.task.cancel()

    def pause(self, paused: bool) -> None:
        """Do nothing: Ray has no back-pressure, and a reply is no longer than a context."""

    def release_rows(self, count: int) -> None:
        """Do nothing, since no logits are relayed."""

    def spell(self, token: int) -> bytes:
        """Return a token's bytes in the request's model."""
        return self.spellings[token]


class ClusterBackend:
    """This is the Backend of a cluster's `Gateway`, which sends each request to a `Replica`.

    A replica is a Ray process with its own daemon. If one dies, its requests resume on another.
    """

    def __init__(self, settings: Settings, handle: Any) -> None:
        self.models = resolve_models(settings, {})
        self._settings, self._handle = settings, handle
        self._relay = handle.options(method_name="relay", stream=True)
        self._spellings: dict[str | None, list[bytes]] = {}
        self._status_task: asyncio.Task[Status] | None = None

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        """Start a task that sends a request to a replica, and return the handle that cancels it.

        All its answers, and any failure, go to `sink`.
        """
        handle = _RelayedRequest()
        handle.task = asyncio.create_task(self._answer(request, caller, sink, handle))
        handle.task.add_done_callback(lambda task: sink(last_answer(request.id, task)))
        return handle

    async def kinds(self, wait: bool) -> dict[str, ModelKind | None]:
        """Return each model's kind by its name, as a replica knows it."""
        asked = ListModels(0, wait=wait)
        answer = await self._relay_with_failover(asked, Caller("http", "door"), lambda *_: None)
        if isinstance(answer, Failed):
            raise answer.to_error()
        assert isinstance(answer, Models)
        return {model.name: model.kind for model in answer.models}

    async def status(self) -> Status:
        """Return the whole cluster's status. Callers at the same time share one poll of it."""
        if not self._status_task or self._status_task.done():
            self._status_task = asyncio.create_task(self._collect_statuses())
        return await asyncio.shield(self._status_task)

    async def render_metrics(self) -> bytes:
        """Return the metrics that follow from the cluster's status, in Prometheus's format."""
        return render_status(await self.status())

    def watch_lanes(self) -> AsyncGenerator[Update]:
        """Raise Unsupported, since a cluster has no timeline."""
        raise Unsupported("a cluster has no timeline; its lanes are on many machines")

    async def _answer(
        self, request: StreamRequest | Call, caller: Caller, sink: Sink, handle: _RelayedRequest
    ) -> Answer:
        """Run a request on a replica, pass its earlier answers to `sink`, and return the last.

        A streamed request first gets the model's vocabulary for `handle.spell`, which is fetched
        once and cached.
        """
        if isinstance(request, StreamRequest):
            if (model := request.options.model) not in self._spellings:
                answer = await self._relay_with_failover(
                    GetVocabulary(request.id, model), caller, sink
                )
                if not isinstance(answer, Vocabulary):
                    return answer
                self._spellings[model] = answer.spellings
            handle.spellings = self._spellings[model]
        return await self._relay_with_failover(request, caller, sink)

    async def _relay_with_failover(
        self, request: StreamRequest | Call, caller: Caller, sink: Sink
    ) -> Answer:
        """Send a request to a replica, and resume it on another whenever one dies or shuts down.

        Return the last answer, and pass the earlier ones to `sink`. Raise Unavailable if no replica
        takes it within `_FIND_REPLICA_S`, or `_FRUITLESS_REPLICAS` in a row die without progress.
        """
        received, loop = ResumeState(request), asyncio.get_running_loop()
        hello = encode(Hello(SOCKET_PROTOCOL, caller.owner, str(caller.client)))
        shared = self._settings.share_prefixes == "all"
        prefixes = prefixes_of(request, "" if shared else caller.owner)
        deadline, fruitless = loop.time() + _FIND_REPLICA_S, 0
        while fruitless < _FRUITLESS_REPLICAS:
            batches, taken = (
                self._relay.remote(hello + encode(received.next_request()), prefixes=prefixes),
                False,
            )
            try:
                async with asyncio.timeout_at(deadline) as finding:
                    async for answers in cast(AsyncIterator[list[Answer]], batches):
                        if not taken:
                            finding.reschedule(None)
                            taken, fruitless = True, fruitless + 1
                        for answer in answers:
                            if isinstance(answer, Failed) and answer.code == ShuttingDown.code:
                                taken, fruitless = False, 0  # as if it were gone already
                                continue
                            if is_last(answer):
                                return answer
                            received.record(answer)
                            sink(answer)
                            fruitless = 0
            except TimeoutError:
                raise Unavailable(
                    f"no replica took the request within {_FIND_REPLICA_S:g} s"
                ) from None
            except (RayError, RayServeException) as error:
                log.warning("a replica failed (%s); trying another", type(error).__name__)
            except asyncio.CancelledError:
                batches.cancel()
                raise
            deadline = loop.time() + _FIND_REPLICA_S if taken else deadline
            await asyncio.sleep(_RETRY_S)
        raise Unavailable("replicas keep dying before they answer; see Ray's logs")

    async def _collect_statuses(self) -> Status:
        """Ask every replica for its status, and merge those that answer in time.

        If none does, return a status that is not ready.
        """
        reports: list[Any] = []
        with suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(2 * _STATUS_S):
                everyone = self._handle.broadcast("identified_status")
                reports = await everyone.results_async(timeout_s=_STATUS_S, return_exceptions=True)
        statuses: dict[str, Status] = dict(
            report for report in reports if isinstance(report, tuple)
        )
        if not statuses:
            model = self.models.models[0].spec
            return Status(False, "no replica is running", RELEASE, 0, model.name, model.weights)
        return merge_statuses(statuses)
