"""The daemon's Backend: it bounds the queue, and sends each request on its way."""

import asyncio
import os
from pathlib import Path

from laneway_abi import defaults
from laneway_abi.answers import Answer, Failed, Finished, StatusReport
from laneway_abi.errors import Error, ModelNotFound, ShuttingDown, Unavailable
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
from laneway_daemon.observe.trace import Trace
from laneway_daemon.packer import Packer
from laneway_daemon.serving.budgets import Queue, QueueBudget
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.serving.inference import Inference
from laneway_daemon.serving.model import Model, load_model
from laneway_daemon.serving.status import lane_statuses, worker_statuses
from laneway_daemon.serving.turns import Turns
from laneway_daemon.settings import Settings, SettingsError
from laneway_daemon.store.calls import answer_store_request
from laneway_daemon.store.database import Database
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.crew import Crew


class Service:
    """It takes requests from the start. Those that need the model wait until it is loaded."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._text = TextService(settings.template_timeout)
        self._trace = _open_trace(settings.trace) if settings.trace else None
        self._crew = Crew(settings, Machine(), self._trace)
        state_dir = Path(settings.state_dir) if settings.state_dir else defaults.state_dir()
        self._database = Database(state_dir / "conversations.sqlite3")
        self._turns = Turns(self._database)
        self._queue = QueueBudget(settings.lanes * settings.workers, settings.max_queue)
        self._exchanges: set[Exchange] = set()
        self._settled = asyncio.Event()  # the model has loaded, or never will
        self._inference: Inference | None = None
        self._load_failure = ""
        self._draining = False

    async def start(self, packer: Packer) -> Model:
        try:
            model = await load_model(self._settings, packer, self._text, self._crew)
        except (Error, OSError) as error:
            self._load_failure = f"cannot load {self._settings.model}: {error}"
            self._settled.set()
            raise Unavailable(self._load_failure) from None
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

    def abort(self) -> None:
        for exchange in self._exchanges:
            exchange.abort(
                ShuttingDown("the daemon stopped before this request was done; send it again")
            )

    async def stop(self) -> None:
        await asyncio.gather(self._crew.stop(), self._text.stop(), self._database.close())
        if self._trace:
            self._trace.close()

    def submit(self, request: StreamRequest | Call, caller: Caller, sink: Sink) -> Handle:
        exchange = Exchange(request.id, caller, sink, self._crew)
        if isinstance(request, GetStatus):
            exchange.start(self._answer(request, exchange), lambda answer: None)
            return exchange
        resumed = isinstance(request, StreamRequest) and request.resume is not None
        if self._draining and not resumed:
            raise ShuttingDown(
                "the daemon is shutting down; send the request again once it is back"
            )
        self._check_model(request)
        queue = _queue_of(request)
        try:
            self._queue.take(queue, resumed=resumed)
        except Error as error:
            self._crew.metrics.outcomes.labels(error.code).inc()
            raise

        def on_end(answer: Answer) -> None:
            if isinstance(answer, Finished | Failed):
                outcome = answer.code if isinstance(answer, Failed) else answer.finish_reason
                self._crew.metrics.outcomes.labels(outcome).inc()
            self._queue.give_back(queue)
            self._exchanges.remove(exchange)

        self._exchanges.add(exchange)
        exchange.start(self._answer(request, exchange), on_end)
        return exchange

    async def _answer(self, request: StreamRequest | Call, exchange: Exchange) -> Answer:
        if isinstance(request, GetStatus):
            return StatusReport(request.id, self.status())
        if isinstance(request, StoreRequest):
            return await answer_store_request(request, exchange.caller.owner, self._database)
        await self._settled.wait()
        if not self._inference:
            raise Unavailable(self._load_failure)
        if isinstance(request, Turn):
            return await self._turns.take(request, exchange, self._inference)
        assert isinstance(request, Generate | Chat | Score | Tokenize | Detokenize)
        return await self._inference.answer(request, exchange)

    def _check_model(self, request: StreamRequest | Call) -> None:
        named = getattr(
            request.options if isinstance(request, StreamRequest) else request, "model", None
        )
        if named not in (None, self._settings.model):
            raise ModelNotFound(
                f"model: this daemon serves {self._settings.model!r}; name that, or none"
            )

    def spell(self, token: int) -> bytes:
        assert self._inference
        text = self._inference.model.text
        if token in text.control_text:
            return text.control_text[token].encode()
        return b"".join(text.token_bytes[token : token + 1])

    def render_metrics(self) -> bytes:
        return self._crew.metrics.render(self.status())

    def status(self) -> Status:
        crew, model = self._crew, self._inference and self._inference.model
        detail = ""
        if self._draining:
            detail = "shutting down"
        elif not model:
            detail = "loading the model"
        elif not any(supervisor.ready for supervisor in crew.supervisors):
            detail = crew.failure or "restarting a worker"
        lanes, workers = lane_statuses(crew), worker_statuses(crew)
        return Status(
            ready=not detail,
            detail=detail,
            version=RELEASE,
            pid=os.getpid(),
            model=self._settings.model,
            weights=self._settings.weights,
            context=model.context if model else 0,
            fingerprint=model.fingerprint if model else "",
            confined=bool(model and model.text.confined)
            and all(w.confined for w in workers if w.ready),
            queued=max(0, len(self._exchanges) - len(lanes)),
            lanes=lanes,
            workers=workers,
            totals=crew.totals,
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
