"""The service is a daemon's Backend. It bounds the queue, and routes each request by its kind."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from laneway_abi.defaults import hub_cache
from laneway_abi.errors import Error, ShuttingDown, Unavailable, Unsupported
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.answers import Answer, Details, Done, Failed, Finished, StatusReport
from laneway_abi.protocol.records import ModelKind, Status
from laneway_daemon.backend import Caller, Handle, Sink
from laneway_daemon.disk_cache.entries import conversation_tag
from laneway_daemon.machine import Machine
from laneway_daemon.models import KIND_NAMES, ModelSet
from laneway_daemon.observe.trace import Trace
from laneway_daemon.observe.updates import Update
from laneway_daemon.packer import Packer
from laneway_daemon.served import ServedModels
from laneway_daemon.serving.budgets import LogitsBudget, Queue, QueueBudget
from laneway_daemon.serving.inputs import answer_embed, answer_rerank
from laneway_daemon.serving.listing import Listing
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.model_files import Downloads, FactsCache
from laneway_daemon.serving.registry import ModelRegistry
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.serving.status import build_status
from laneway_daemon.serving.turn_order import TurnOrder
from laneway_daemon.serving.turns import answer_turn
from laneway_daemon.settings import SettingsError
from laneway_daemon.store.database import Database
from laneway_daemon.store.requests import answer_store_request
from laneway_daemon.workers.shared import SharedResources

_KINDS: dict[type, ModelKind] = {r.Embed: "embedding", r.Rerank: "rerank"}  # the rest are for chat
_ANY_KIND = r.Tokenize | r.Detokenize | r.GetVocabulary | r.LoadModel


class Plugin(Protocol):
    """This is the interface of a feature that takes over some requests from `Service`.

    `Service` offers each request to its plugins first. `ControllerPlugin` and `LibraryPlugin`
    implement it.
    """

    def claims(self, request: r.StreamRequest | r.Call) -> bool:
        """Return whether this plugin is the one to answer a request."""

    async def answer(self, request: r.StreamRequest | r.Call, handle: RequestHandle) -> Answer:
        """Do all the work of a request that it has claimed, and return the last answer."""

    async def stop(self) -> None:
        """End the plugin's own processes, as the daemon stops."""


class Service:
    """This is the `Backend` of a single daemon, to which the front doors submit every request.

    It owns the model registry, the conversation store and the queue limits, and runs each request
    in a `RequestHandle`. A request that needs a model waits until the model has loaded.
    """

    def __init__(self, served: ServedModels) -> None:
        self.served, self._settings = served, (settings := served.settings)
        self.plugins: list[Plugin] = []
        trace, machine = _open_trace(settings.trace) if settings.trace else None, Machine()
        self._shared = SharedResources(settings, machine, trace)
        self.disk_cache = self._shared.disk_cache
        self.registry = ModelRegistry(settings, self._shared, machine)
        self.registry.set_models(served.current())
        served.on_change = self.registry.set_models
        self.facts = FactsCache(settings)
        self._listing = Listing(served, self.registry, self.facts)
        self.downloads = Downloads(settings, self.facts)
        self._preloading: asyncio.Task[LoadedModel | Error] | None = None
        self._database = Database(settings.state_path / "conversations.sqlite3")
        self._turn_order = TurnOrder(settings.state_path)
        self._queue = QueueBudget(settings.lanes * settings.workers, settings.max_queue)
        self._logits = LogitsBudget()
        self._open: set[RequestHandle] = set()
        self._draining = False
        self._fatal = ""  # why the daemon cannot start

    @property
    def models(self) -> ModelSet:
        """Return the models that are served now."""
        return self.served.current()

    async def kinds(self, wait: bool) -> dict[str, ModelKind | None]:
        """Return each model's kind by its name, with `wait` once any downloads have ended."""
        if wait:
            await self.downloads.wait()
        entries = list(self.registry.entries.values())
        unloaded = [entry for entry in entries if not entry.model]
        facts = await self.facts.read([entry.spec for entry in unloaded]) if unloaded else []
        for entry, known in zip(unloaded, facts, strict=True):
            entry.kind = entry.model.kind if entry.model else known.kind
        return {entry.spec.name: entry.kind for entry in entries}

    def preload(self, name: str, packer: Packer) -> Awaitable[LoadedModel | Error]:
        """Start loading the daemon's first model, and return an awaitable of the outcome.

        Awaiting it gives the `LoadedModel`, or gives the `Error` without raising it. If the load
        fails, later requests are refused with Unavailable and the cause.
        """

        def note_failure(load: asyncio.Task[LoadedModel | Error]) -> None:
            """Keep the reason for a failed load, with which later requests are refused."""
            if not load.cancelled() and isinstance(outcome := load.result(), Error):
                self._fatal = str(outcome)

        self.downloads.preloaded = self.models.named(name).spec
        self._preloading = load = self.registry.begin_load(name, packer)
        load.add_done_callback(note_failure)
        return asyncio.shield(load)

    async def drain(self) -> None:
        """Refuse new requests, and wait up to `--drain-timeout` for the open ones to finish.

        Resumed streams and status requests are still taken. There is no wait if no model is loaded
        and none has failed to load.
        """
        self._draining = True
        settled = any(entry.failure or entry.model for entry in self.registry.all_entries)
        if settled and (tasks := [handle.task for handle in self._open]):
            await asyncio.wait(tasks, timeout=self._settings.drain_timeout)

    def abort(self) -> None:
        """Fail every open request with ShuttingDown, and end every watch of the timeline."""
        self._shared.metrics.timeline.close()
        self._turn_order.close()
        for handle in self._open:
            handle.abort(
                ShuttingDown("the daemon stopped before this request was done; send it again")
            )

    async def stop(self) -> None:
        """End every child process, and close the store and the trace."""
        self.downloads.start(ModelSet(()))
        plugins = (plugin.stop() for plugin in self.plugins)
        await asyncio.gather(self.registry.stop(), self._database.close(), *plugins)
        await self._listing.last_use.close()
        await self.disk_cache.close()
        if self._shared.trace:
            self._shared.trace.close()

    def submit(self, request: r.StreamRequest | r.Call, caller: Caller, sink: Sink) -> Handle:
        """Start answering a request in a task, and return the handle that can cancel or pause it.

        Answers and later failures go to `sink`. A refusal is raised at once, as Overloaded,
        ShuttingDown, Unavailable or ModelNotFound. An `Inquiry` is never refused.
        """
        handle = RequestHandle(
            request.id,
            caller,
            sink,
            self._cache_domain(caller),
            partial(self._use_model, request),
            self._logits,
        )
        work = partial(self._answer, request, handle)
        if isinstance(request, r.Inquiry):
            handle.start(work, lambda answer: None)
            return handle
        queue = self._admit(request)

        def on_end(answer: Answer) -> None:
            """Count a `Finished` or `Failed` answer in the metrics, and mark the request closed."""
            if isinstance(answer, Finished | Failed):
                outcome = answer.code if isinstance(answer, Failed) else answer.finish_reason
                self._shared.metrics.outcomes.labels(outcome).inc()
            self._queue.give_back(queue)
            self._open.remove(handle)

        self._open.add(handle)
        handle.start(work, on_end)
        return handle

    async def status(self) -> Status:
        """Return the state of the models, workers and lanes."""
        self.served.current()
        is_starting = self._preloading and not self._preloading.done()
        unready = "shutting down" if self._draining else "loading the model" * bool(is_starting)
        status = build_status(self.registry, self._shared.totals, len(self._open), unready)
        return replace(
            status,
            state_dir=str(self._settings.state_path.absolute()),
            cache_dir=str(self._settings.cache_path.absolute()),
            hub_cache=str(hub_cache()),
            disk_cache_bytes=self.disk_cache.index.size_bytes,
            disk_cache_limit_bytes=self.disk_cache.index.limit_bytes,
        )

    async def render_metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return self._shared.metrics.render(await self.status())

    def watch_lanes(self) -> AsyncGenerator[Update]:
        """Yield snapshots of the lanes and the queue until shutdown, as `Timeline.watch` does."""
        return self._shared.metrics.timeline.watch()

    def _admit(self, request: r.StreamRequest | r.Call) -> Queue:
        """Count a request against its queue's limit, and return that queue.

        Raise Unavailable if the preload failed, ShuttingDown while draining unless the request is a
        resume, ModelNotFound for an unknown model, and Overloaded if the queue is full.
        """
        if self._fatal:
            raise Unavailable(self._fatal)
        resumed = isinstance(request, r.StreamRequest) and request.resume is not None
        if self._draining and not resumed:
            raise ShuttingDown(
                "the daemon is shutting down; send the request again once it is back"
            )
        if (name := _model_named(request)) is not None:
            self.models.find(name)
        queue = _queue_of(request)
        try:
            self._queue.take(queue, resumed=resumed)
        except Error as error:
            self._shared.metrics.outcomes.labels(error.code).inc()
            raise
        return queue

    async def _answer(self, request: r.StreamRequest | r.Call, handle: RequestHandle) -> Answer:
        """Route a request by its type, and return its last answer.

        Plugins are asked first. The rest go to the status, the listing, the conversation store,
        `answer_turn`, `answer_embed`, `answer_rerank` or `RequestHandle.answer`.
        """
        for plugin in self.plugins:
            if plugin.claims(request):
                return await plugin.answer(request, handle)
        if isinstance(request, r.GetStatus):
            return StatusReport(request.id, await self.status())
        if isinstance(request, r.ListModels):
            if request.wait:
                await self.downloads.wait()
            return await self._listing.answer(request, may_manage=handle.caller.may_manage)
        if isinstance(request, r.ShowModel):
            models = self.models
            if handle.caller.may_manage and not models.get(request.model):
                with suppress(SettingsError):
                    models = self.served.resolve(replace(self.served.settings, library=True))
            (details,) = await self._listing.describe([models.named(request.model)])
            return Details(request.id, details)
        if isinstance(request, r.LoadModel):
            if request.keep_alive == 0:
                await self.registry.unload_when_idle(self.models.named(request.model).name)
            else:
                await handle.use_model()
            return Done(request.id)
        if isinstance(request, r.Embed):
            return await answer_embed(request, handle)
        if isinstance(request, r.Rerank):
            return await answer_rerank(request, handle)
        if isinstance(request, r.StoreRequest):
            answer = await answer_store_request(request, handle.caller.owner, self._database)
            if isinstance(request, r.ClearConversation | r.DeleteConversation):
                tag = conversation_tag(handle.caller.owner, request.conversation)
                await self.disk_cache.forget(tag)
            return answer
        if isinstance(request, r.Turn):
            return await answer_turn(request, handle, self._database, self._turn_order)
        assert isinstance(request, r.Generate | r.Chat | r.ModelCall)
        return await handle.answer(request)

    @asynccontextmanager
    async def _use_model(self, request: r.StreamRequest | r.Call) -> AsyncIterator[LoadedModel]:
        """Yield the model that a request names, or the only one of its kind, and keep it loaded.

        Raise Unsupported if the model is of another kind, or else as `ModelRegistry.use` does.
        """
        kind = _KINDS.get(type(request), "chat")
        chosen = await self.models.choose(_model_named(request), kind, self.kinds)
        name = chosen.name
        if failure := await self.downloads.wait(chosen.spec):
            raise Unavailable(f"cannot load {name}: {failure}")
        entry = self.registry.entries.get(name)
        if (draft := chosen.spec.draft) and not (entry and entry.loading):
            await self.downloads.wait(draft)
        async with self.registry.use(name, _keep_alive_of(request)) as model:
            self._listing.last_use.note(name)
            if model.kind != kind and not isinstance(request, _ANY_KIND):
                raise Unsupported.of_field(
                    "model",
                    f"{name} is {KIND_NAMES[model.kind]}, and this request needs "
                    f"{KIND_NAMES[kind]}",
                )
            yield model

    def _cache_domain(self, caller: Caller) -> str:
        """Return the key that requests must have in common to share cached prefixes.

        It follows `--share-prefixes`: it is random for "off", the caller's owner and tenant for
        "user", and otherwise the same for everyone.
        """
        if self._settings.share_prefixes == "off":
            return secrets.token_hex(16)
        return f"{caller.owner} {caller.tenant}" if self._settings.share_prefixes == "user" else ""


def _model_named(request: r.StreamRequest | r.Call) -> str | None:
    """Return the name of the model that a request asks for, if it names one."""
    if isinstance(request, r.StreamRequest | r.CountTokens):
        return request.options.model
    if isinstance(request, r.ModelCall | r.InputsRequest | r.LoadModel):
        return request.model
    return None


def _keep_alive_of(request: r.StreamRequest | r.Call) -> float | None:
    """Return how long a request asks for its model to stay loaded afterwards, if it does."""
    if isinstance(request, r.StreamRequest):
        return request.options.keep_alive
    return request.keep_alive if isinstance(request, r.InputsRequest | r.LoadModel) else None


def _queue_of(request: r.StreamRequest | r.Call) -> Queue:
    """Return the request's priority if it needs a lane, or else "laneless", to name its queue."""
    if isinstance(request, r.StreamRequest):
        return request.options.priority
    return request.priority if isinstance(request, r.Score | r.InputsRequest) else "laneless"


def _open_trace(path: str) -> Trace:
    """Open the file of `--trace`, or raise SettingsError."""
    try:
        return Trace(Path(path))
    except OSError as error:
        raise SettingsError(f"cannot write the trace {path}: {error.strerror}") from None
