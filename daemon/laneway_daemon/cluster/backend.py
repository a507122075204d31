"""The gateway's Backend: a request goes to a replica, and on to another if that one dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Any, cast

from msgspec.structs import astuple, replace
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from laneway._replies import Pending, Reply
from laneway_abi.errors import ShuttingDown, Unavailable, Unsupported
from laneway_abi.protocol.answers import Answer, Failed, Vocabulary, is_last
from laneway_abi.protocol.frames import encode
from laneway_abi.protocol.records import Status, Totals
from laneway_abi.protocol.requests import Call, GetVocabulary, Hello, StreamRequest
from laneway_abi.versions import RELEASE, SOCKET_PROTOCOL
from laneway_daemon.backend import Caller, Handle, Sink
from laneway_daemon.cluster.prefixes import prefixes_of
from laneway_daemon.observe.metrics import render_status
from laneway_daemon.observe.updates import Update
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.settings import Settings

log = logging.getLogger(__name__)

_FINDING_S = 60.0  # for a replica to take a request, which is time enough for one to restart
_RETRY_S = 0.1
_FRUITLESS_REPLICAS = 4  # in a row, before it seems that a request is what kills them
_STATUS_S = 5.0


class _Relayed(Exchange):
    """Ray has no back-pressure, so a pause changes nothing; a reply is no longer than a context."""

    spellings: list[bytes]

    def spell(self, token: int) -> bytes:
        return self.spellings[token]


class Replicas:
    def __init__(self, settings: Settings, handle: Any) -> None:
        self._settings, self._handle = settings, handle
        self._relay = handle.options(method_name="relay", stream=True)
        self._spellings: dict[str | None, list[bytes]] = {}
        self._survey: asyncio.Task[Status] | None = None

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        exchange = _Relayed(request.id, caller, sink)
        exchange.start(self._answer(request, exchange), lambda answer: None)
        return exchange

    async def status(self) -> Status:
        """Those who ask at the same time share one round of the replicas."""
        if not self._survey or self._survey.done():
            self._survey = asyncio.create_task(self._ask_all())
        return await asyncio.shield(self._survey)

    async def render_metrics(self) -> bytes:
        return render_status(await self.status())

    def watch_lanes(self) -> AsyncGenerator[Update]:
        raise Unsupported("a cluster has no timeline; its lanes are on many machines")

    async def _answer(self, request: StreamRequest | Call, exchange: _Relayed) -> Answer:
        if not isinstance(request, StreamRequest):
            return await self._follow(Pending(request), exchange)
        if (model := request.options.model) not in self._spellings:
            answer = await self._follow(Pending(GetVocabulary(request.id, model)), exchange)
            if not isinstance(answer, Vocabulary):
                return answer
            self._spellings[model] = answer.spellings
        exchange.spellings = self._spellings[model]
        return await self._follow(Reply(request), exchange)

    async def _follow(self, pending: Pending, exchange: Exchange) -> Answer:
        """`pending` is the client library's record, from which a stream resumes."""
        caller, loop = exchange.caller, asyncio.get_running_loop()
        hello = encode(Hello(SOCKET_PROTOCOL, caller.owner, str(caller.client)))
        shared = self._settings.share_prefixes == "all"
        prefixes = prefixes_of(pending.request, "" if shared else caller.owner)
        deadline, fruitless = loop.time() + _FINDING_S, 0
        while fruitless < _FRUITLESS_REPLICAS:
            batches, taken = (
                self._relay.remote(hello + encode(pending.again()), prefixes=prefixes),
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
                            pending.accept(answer, int)
                            exchange.sink(answer)
                            fruitless = 0
            except TimeoutError:
                raise Unavailable(f"no replica took the request within {_FINDING_S:g} s") from None
            except (RayError, RayServeException) as error:
                log.warning("a replica failed (%s); trying another", type(error).__name__)
            except asyncio.CancelledError:
                batches.cancel()
                raise
            deadline = loop.time() + _FINDING_S if taken else deadline
            await asyncio.sleep(_RETRY_S)
        raise Unavailable("replicas keep dying before they answer; see Ray's logs")

    async def _ask_all(self) -> Status:
        reports: list[Any] = []
        with suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(2 * _STATUS_S):
                everyone = self._handle.broadcast("status")
                reports = await everyone.results_async(timeout_s=_STATUS_S, return_exceptions=True)
        statuses = [report for report in reports if isinstance(report, Status)]
        if not statuses:
            settings = self._settings
            return Status(
                False, "no replica is running", RELEASE, 0, settings.model[0], settings.weights
            )
        statuses.sort(key=lambda status: status.pid)
        return replace(
            max(statuses, key=lambda status: status.ready),
            queued=sum(status.queued for status in statuses),
            lanes=[lane for status in statuses for lane in status.lanes],
            workers=[worker for status in statuses for worker in status.workers],
            totals=Totals(*map(sum, zip(*(astuple(s.totals) for s in statuses), strict=True))),
        )
