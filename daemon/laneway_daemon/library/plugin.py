"""The library's requests are answered here, for the callers who may manage the daemon."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from laneway_abi.errors import (
    Error,
    Forbidden,
    InvalidRequest,
    ModelNotFound,
    Overloaded,
    Unavailable,
)
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import Clean, CleanScope, PackedModel
from laneway_abi.protocol import answers as a
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.records import FreedFile
from laneway_abi.sources import absolute_source, hub_name
from laneway_daemon.library.claims import Claims
from laneway_daemon.library.entries import entry_to_pull, free_name, known_models
from laneway_daemon.library.reload import Reloader
from laneway_daemon.models import ModelSet, ServedModel
from laneway_daemon.packer import Packer, folders_of, prepare_task
from laneway_daemon.serving.registry import RegistryEntry
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.serving.service import Service
from laneway_daemon.settings import ModelSettings, SettingsError

log = logging.getLogger("laneway")

_PULLS_AT_ONCE = 4


class LibraryPlugin:
    """This `Plugin` answers every `ManageRequest`.

    Packers do the work on files. A model enters the library only once it is ready to be served, and
    leaves it before any of its files is deleted.
    """

    def __init__(self, service: Service, reloader: Reloader, claims: Claims) -> None:
        self._served, self._registry, self._facts = service.served, service.registry, service.facts
        self._downloads, self._reloader, self._claims = service.downloads, reloader, claims
        self._disk_cache = service.disk_cache
        self._pull_places = asyncio.Semaphore(_PULLS_AT_ONCE)
        self._tidying: set[asyncio.Task[None]] = set()

    def claims(self, request: r.StreamRequest | r.Call) -> bool:
        """Return whether a request is one to manage the daemon."""
        return isinstance(request, r.ManageRequest)

    async def answer(self, request: r.StreamRequest | r.Call, handle: RequestHandle) -> a.Answer:
        """Carry out a request, or raise Forbidden if its caller may not manage the daemon."""
        assert isinstance(request, r.Management)
        if not handle.caller.may_manage:
            raise Forbidden("only the daemon's own user and root may manage it; try sudo")
        match request:
            case r.PullModel():
                return await self._pull(request, handle)
            case r.CopyModel():
                return await self._copy(request)
            case r.StopModel():
                name = self._served.current().named(request.model).name
                return a.Stopped(request.id, await self._registry.unload_when_idle(name))
            case r.RemoveModel():
                return a.Freed(request.id, await self._remove(request.model))
            case r.Prune(prompts=True):
                return a.Freed(request.id, await self._disk_cache.empty(dry_run=request.dry_run))
            case r.Prune():
                return a.Freed(request.id, await self._clean("everything", dry_run=request.dry_run))
            case r.Reload():
                try:
                    self._reloader.reload(request.keys)
                except SettingsError as error:
                    raise InvalidRequest(f"nothing was reloaded: {error}") from None
                return a.Done(request.id)

    async def stop(self) -> None:
        """Let the packers that are tidying up after a pull finish."""
        await asyncio.gather(*self._tidying)
        await self._claims.release()

    def _known(self) -> ModelSet:
        """Return the models that are served or are in the library."""
        served = self._served
        return known_models(served.current(), served.store.read(), served.settings)

    async def _pull(self, request: r.PullModel, handle: RequestHandle) -> a.Pulled:
        """Download and pack a model, add it to the library, and retire any older revision."""
        settings, (name, own, is_stored) = (
            self._served.settings,
            entry_to_pull(request, self._known()),
        )
        spec = ServedModel.configure(name, own, settings).spec
        task = prepare_task(settings, spec, download="newest", yields_cpu=True, reports=True)

        def report(progress: a.Progress) -> None:
            if not handle.paused:
                handle.sink(replace(progress, id=request.id))

        self._claims.pulling.append(spec)
        try:
            await self._claims.renew_soon()
            async with self._pull_places:
                packed: PackedModel = await Packer(task, request.token).result(report=report)
            if is_stored:
                try:
                    await self._change(lambda models: models.update({name: own}))
                except Unavailable as error:
                    if request.name:
                        raise
                    report(a.Progress(0, f"It is not added to the library: {error}"))
            elif self._served.current().named(name).spec.weights != spec.weights:
                report(a.Progress(0, f"The daemon's settings keep {name} at other weights."))
        except BaseException:
            self._tidying.add(tidying := asyncio.create_task(self._tidy("stale")))
            tidying.add_done_callback(self._tidying.discard)
            raise
        finally:
            self._claims.pulling.remove(spec)
            self._claims.renew_soon()
        self._facts.forget_problems()
        self._downloads.start(self._served.current())
        self._registry.renew(lambda entry: _is_older(entry, spec, packed))
        await self._registry.wait_for_unloads()
        if hub_name(spec.source):
            await self._tidy("older revisions", spec)
        log.info("pulled %s", name)
        return a.Pulled(
            request.id,
            name,
            name in self._registry.entries,
            *packed.choice,
            spec.weights if packed.folder else "GGUF",
            packed.weights_files[0],
        )

    async def _copy(self, request: r.CopyModel) -> a.Done:
        """Add a model to the library under another name."""
        model = _named(known := self._known(), request.model)
        name = free_name(request.target, known)
        own = replace(model.own, source=absolute_source(model.spec.source), aliases=None)
        await self._change(lambda models: models.update({name: own}))
        return a.Done(request.id)

    async def _remove(self, name: str) -> list[FreedFile]:
        """Take a model out of the library, and delete the files that no other model needs."""
        model = _named(self._known(), name)
        served, entry = self._served.current(), self._registry.entries.get(model.name)
        if model.origin == "settings":
            raise InvalidRequest.of_field(
                "model",
                f"the daemon's settings name {model.name}; take it out of them, reload, and prune",
            )
        known, tables = self._known(), self._served.settings.models
        if users := [user for user, own in tables.items() if known.get(own.source) == model]:
            raise InvalidRequest.of_field(
                "model", f"{model.name} is the source of {users[0]} in the daemon's settings"
            )
        drafts = self._served.settings.draft_model, *(own.draft_model for own in tables.values())
        if model in map(known.get, drafts):
            raise InvalidRequest.of_field(
                "model", f"{model.name} is a draft model in the daemon's settings"
            )
        if model == served.get(served.default):
            raise InvalidRequest.of_field("model", f"{model.name} is the daemon's --default-model")
        if entry and entry.is_busy:
            raise Overloaded(f"{model.name} is in use; try again when its requests have ended")
        await self._change(lambda models: models.pop(model.name, None))
        await self._registry.wait_for_unloads()
        log.info("removed %s", model.name)
        return await self._clean("model", model.spec)

    async def _change(self, edit: Callable[[dict[str, ModelSettings]], object]) -> None:
        """Change the stored library, and serve it as it then is."""
        await asyncio.to_thread(self._served.store.change, edit)
        await self._claims.renew_soon()

    async def _tidy(self, scope: CleanScope, model: ModelSpec | None = None) -> None:
        """Delete what a pull has left behind: older revisions, or half-packed weights."""
        with suppress(Error, OSError):
            await self._clean(scope, model)

    async def _clean(
        self, scope: CleanScope, model: ModelSpec | None = None, *, dry_run: bool = False
    ) -> list[FreedFile]:
        """Have a packer delete what is in `scope`, but for what any model needs."""
        await self._claims.renew_soon()
        running = (entry.spec for entry in self._registry.all_entries if entry.processes)
        settings, library = self._served.settings, self._served.store.read()
        stored = (ServedModel.configure(*each, settings).spec for each in library.items())
        keep = [
            *(it.spec for it in self._served.current()),
            *stored,
            *running,
            *self._claims.pulling,
        ]
        task = Clean(folders_of(settings), list(dict.fromkeys(keep)), scope, model, dry_run)
        freed: list[FreedFile] = await Packer(task).result(list[FreedFile])
        return freed


def _named(known: ModelSet, name: str) -> ServedModel:
    """Return the model that has this name, or raise ModelNotFound."""
    if not (model := known.get(name)):
        raise ModelNotFound.of_field(
            "model", f"no one model is called {name[:200]!r}; `laneway list` shows their names"
        )
    return model


def _is_older(entry: RegistryEntry, pulled: ModelSpec, packed: PackedModel) -> bool:
    """Return whether a model was loaded, or failed to, before a pull that changed its files."""
    if absolute_source(entry.spec.source) != pulled.source:
        return False
    if not (loaded := entry.processes and entry.processes.packed):
        return bool(entry.failure)
    if entry.spec == pulled:
        return loaded != packed
    return (loaded.folder, loaded.gguf_files) != (packed.folder, packed.gguf_files)
