"""The daemon's Backend: it bounds the queue, and sends each request on its way."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from laneway_abi import defaults
from laneway_abi.answers import Answer, StatusReport
from laneway_abi.errors import Error, ShuttingDown, Unavailable
from laneway_abi.options import Priority
from laneway_abi.records import Status
from laneway_abi.requests import (
    Call,
    Chat,
    Detokenize,
    Generate,
    GetStatus,
    Score,
    StoreRequest,
    StreamRequest,
    Tokenize,
    Turn,
)
from laneway_abi.versions import RELEASE
from laneway_daemon.backend import Caller, Handle, Sink
from laneway_daemon.machine import Machine
from laneway_daemon.serving.budgets import QueueBudget
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.serving.inference import Inference
from laneway_daemon.serving.model import Model, load_model
from laneway_daemon.serving.status import lane_statuses, worker_statuses
from laneway_daemon.serving.turns import Turns
from laneway_daemon.settings import Settings
from laneway_daemon.store.calls import answer_store_request
from laneway_daemon.store.database import Database
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.crew import Crew


class Service:
    """It takes requests from the start. Those that need the model wait until it is loaded."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._text = TextService(settings.template_timeout)
        self._crew = Crew(settings, Machine())
        state_dir = (
            Path(settings.state_dir).expanduser() if settings.state_dir else defaults.state_dir()
        )
        self._database = Database(state_dir / "conversations.sqlite3")
        self._turns = Turns(self._database)
        self._queue = QueueBudget(settings.lanes * settings.workers, settings.max_queue)
        self._exchanges: set[Exchange] = set()
        self._settled = asyncio.Event()  # the model has loaded, or never will
        self._inference: Inference | None = None
        self._load_failure = ""
        self._text_task: asyncio.Task[None] | None = None
        self._draining = False

    async def start(self) -> Model:
        try:
            model = await load_model(self._settings, self._text, self._crew)
        except (Error, OSError) as error:
            self._load_failure = f"cannot load {self._settings.model}: {error}"
            self._settled.set()
            raise Unavailable(self._load_failure) from None
        self._text_task = asyncio.create_task(self._text.run())
        self._inference = Inference(self._settings, model, self._text, self._crew)
        self._settled.set()
        return model

    async def drain(self) -> None:
        """Takes no more requests, and gives the present ones until the deadline."""
        self._draining = True
        if self._exchanges and self._settled.is_set():
            await asyncio.wait(
                [e.task for e in self._exchanges], timeout=self._settings.drain_timeout
            )

    async def stop(self) -> None:
        if self._text_task:
            self._text_task.cancel()
            with suppress(asyncio.CancelledError):
                await self._text_task
        await asyncio.gather(self._crew.stop(), self._text.stop(), self._database.close())

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        exchange = Exchange(request.id, caller, sink, self._crew)
        if isinstance(request, GetStatus):
            exchange.start(self._answer(request, exchange), lambda: None)
            return exchange
        if self._draining:
            raise ShuttingDown(
                "the daemon is shutting down; send the request again once it is back"
            )
        priority = _priority_of(request)
        self._queue.take(
            priority, resumed=isinstance(request, StreamRequest) and bool(request.resume)
        )

        def on_end() -> None:
            self._queue.give_back(priority)
            self._exchanges.remove(exchange)

        self._exchanges.add(exchange)
        exchange.start(self._answer(request, exchange), on_end)
        return exchange

    async def _answer(self, request: StreamRequest | Call, exchange: Exchange) -> Answer:
        if isinstance(request, GetStatus):
            return StatusReport(request.id, self._status())
        if isinstance(request, StoreRequest):
            return await answer_store_request(request, exchange.caller.owner, self._database)
        await self._settled.wait()
        if not self._inference:
            raise Unavailable(self._load_failure)
        if isinstance(request, Turn):
            return await self._turns.take(request, exchange, self._inference)
        assert isinstance(request, Generate | Chat | Score | Tokenize | Detokenize)
        return await self._inference.answer(request, exchange)

    def _status(self) -> Status:
        crew, model = self._crew, self._inference and self._inference.model
        detail = ""
        if self._draining:
            detail = "shutting down"
        elif not model:
            detail = "loading the model"
        elif not any(supervisor.ready for supervisor in crew.supervisors):
            detail = crew.failure or "restarting a worker"
        lanes = lane_statuses(crew)
        return Status(
            ready=not detail,
            detail=detail,
            version=RELEASE,
            pid=os.getpid(),
            model=self._settings.model,
            weights=self._settings.weights,
            context=model.context if model else 0,
            fingerprint=model.fingerprint if model else "",
            queued=max(0, len(self._exchanges) - len(lanes)),
            lanes=lanes,
            workers=worker_statuses(crew),
            totals=crew.totals,
        )


def _priority_of(request: StreamRequest | Call) -> Priority:
    if isinstance(request, StreamRequest):
        return request.options.priority
    return request.priority if isinstance(request, Score) else "normal"
