"""The daemon's Backend: it bounds the queue, and sends each request on its way."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from pathlib import Path

from laneway_abi import defaults
from laneway_abi.errors import Error, ShuttingDown, Unavailable
from laneway_abi.protocol.answers import Answer, Failed, Finished, StatusReport
from laneway_abi.protocol.records import Status
from laneway_abi.protocol.requests import (
    Call,
    Chat,
    CountTokens,
    Generate,
    GetStatus,
    ModelCall,
    Score,
    StoreRequest,
    StreamRequest,
    Turn,
    UploadController,
)
from laneway_daemon.backend import Caller, Handle, Sink
from laneway_daemon.controllers.controllers import Controllers
from laneway_daemon.machine import Machine
from laneway_daemon.observe.trace import Trace
from laneway_daemon.observe.updates import Update
from laneway_daemon.packer import Packer
from laneway_daemon.serving.budgets import LogitsBudget, Queue, QueueBudget
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.serving.inference import Inference
from laneway_daemon.serving.instance import Instance
from laneway_daemon.serving.registry import Listing, ModelRegistry
from laneway_daemon.serving.status import report
from laneway_daemon.serving.turns import Turns
from laneway_daemon.settings import Settings, SettingsError
from laneway_daemon.store.calls import answer_store_request
from laneway_daemon.store.database import Database
from laneway_daemon.workers.shared import SharedResources


class Service:
    """It takes requests from the start. Those that need a model wait until it is loaded."""

    def __init__(self, settings: Settings) -> None:
        self._settings, machine = settings, Machine()
        self._shared = SharedResources(
            settings, machine, _open_trace(settings.trace) if settings.trace else None
        )
        self._registry = ModelRegistry(settings, self._shared, machine)
        state_dir = Path(settings.state_dir) if settings.state_dir else defaults.state_dir()
        self._database = Database(state_dir / "conversations.sqlite3")
        self._controllers = Controllers(settings, state_dir / "controllers")
        self._turns = Turns(self._database)
        self._queue = QueueBudget(settings.lanes * settings.workers, settings.max_queue)
        self._logits = LogitsBudget()
        self._exchanges: set[Exchange] = set()
        self._draining = False
        self._fatal = ""  # why the daemon cannot start

    def preload(self, packer: Packer) -> Awaitable[Instance | Error]:
        """Begins to load the only model. If that fails, later requests are given the cause too."""

        def note(load: asyncio.Task[Instance | Error]) -> None:
            if not load.cancelled() and isinstance(outcome := load.result(), Error):
                self._fatal = str(outcome)

        load = self._registry.begin_load(self._registry.find(None), packer)
        load.add_done_callback(note)
        return asyncio.shield(load)

    async def drain(self) -> None:
        """Takes no more requests, and gives those whose model is loaded until the deadline."""
        self._draining = True
        listings = self._registry.listings.values()
        settled = any(x.failure or (x.instance and x.instance.model) for x in listings)
        if settled and (tasks := [exchange.task for exchange in self._exchanges]):
            await asyncio.wait(tasks, timeout=self._settings.drain_timeout)

    def abort(self) -> None:
        self._shared.metrics.timeline.close()
        for exchange in self._exchanges:
            exchange.abort(
                ShuttingDown("the daemon stopped before this request was done; send it again")
            )

    async def stop(self) -> None:
        await asyncio.gather(
            self._registry.stop(), self._database.close(), self._controllers.stop()
        )
        if self._shared.trace:
            self._shared.trace.close()

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        exchange = Exchange(request.id, caller, sink)
        if isinstance(request, GetStatus):
            exchange.start(self._answer(request, exchange), lambda answer: None)
            return exchange
        if self._fatal:
            raise Unavailable(self._fatal)
        resumed = isinstance(request, StreamRequest) and request.resume is not None
        if self._draining and not resumed:
            raise ShuttingDown(
                "the daemon is shutting down; send the request again once it is back"
            )
        if not isinstance(request, StoreRequest | UploadController):
            self._listing_for(request)
        queue = _queue_of(request)
        try:
            self._queue.take(queue, resumed=resumed)
        except Error as error:
            self._shared.metrics.outcomes.labels(error.code).inc()
            raise

        def on_end(answer: Answer) -> None:
            if isinstance(answer, Finished | Failed):
                outcome = answer.code if isinstance(answer, Failed) else answer.finish_reason
                self._shared.metrics.outcomes.labels(outcome).inc()
            self._queue.give_back(queue)
            self._exchanges.remove(exchange)

        self._exchanges.add(exchange)
        exchange.start(self._answer(request, exchange), on_end)
        return exchange

    async def _answer(self, request: StreamRequest | Call, exchange: Exchange) -> Answer:
        if isinstance(request, GetStatus):
            return StatusReport(request.id, await self.status())
        if isinstance(request, StoreRequest):
            return await answer_store_request(request, exchange.caller.owner, self._database)
        if isinstance(request, UploadController):
            return await self._controllers.upload(request, exchange.caller.owner)
        async with self._registry.use(self._listing_for(request)) as instance:
            inference = Inference(self._settings, instance, self._logits, self._controllers)
            exchange.model = inference.model
            if isinstance(request, Turn):
                return await self._turns.take(request, exchange, inference)
            assert isinstance(request, Generate | Chat | ModelCall)
            return await inference.answer(request, exchange)

    def _listing_for(self, request: StreamRequest | ModelCall) -> Listing:
        naming = request.options if isinstance(request, StreamRequest | CountTokens) else request
        return self._registry.find(naming.model)

    async def render_metrics(self) -> bytes:
        return self._shared.metrics.render(await self.status())

    def watch_lanes(self) -> AsyncGenerator[Update]:
        return self._shared.metrics.timeline.watch()

    async def status(self) -> Status:
        listings = list(self._registry.listings.values())
        return report(
            self._settings,
            listings,
            self._shared.totals,
            len(self._exchanges),
            draining=self._draining,
        )


def _queue_of(request: StreamRequest | Call) -> Queue:
    if isinstance(request, StreamRequest):
        return request.options.priority
    return request.priority if isinstance(request, Score) else "laneless"


def _open_trace(path: str) -> Trace:
    try:
        return Trace(Path(path))
    except OSError as error:
        raise SettingsError(f"cannot write the trace {path}: {error.strerror}") from None
