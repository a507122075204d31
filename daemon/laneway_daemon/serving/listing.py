"""A model's details join its settings, what its files say, and its state in the registry."""

import asyncio
import hashlib
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from laneway_abi.preset import Preset
from laneway_abi.processes.packer import ListOllama, ModelFacts
from laneway_abi.protocol.answers import Models
from laneway_abi.protocol.records import ModelDetails, ModelSummary
from laneway_abi.protocol.requests import ListModels
from laneway_abi.sources import absolute_source
from laneway_daemon.models import OPTION_SETTINGS, SAMPLING_SETTINGS, ServedModel
from laneway_daemon.packer import Packer
from laneway_daemon.served import ServedModels
from laneway_daemon.serving.model_files import FactsCache
from laneway_daemon.serving.processes import settled_spec
from laneway_daemon.serving.registry import ModelRegistry
from laneway_daemon.settings import MAX_MODELS, ModelSettings
from laneway_daemon.store.library import LibraryStore
from laneway_daemon.text.reasoning import reasoning_tags

_RECORD_EVERY_S = 60.0


class LastUse:
    """This keeps the time of each name's last request, and stores it about once a minute."""

    def __init__(self, store: LibraryStore) -> None:
        self._store = store
        self._used_s: dict[str, float] = {}
        self._stored_s: dict[str, float] = {}

    def note(self, name: str) -> None:
        """Record that a model is being used now."""
        self._used_s[name] = now_s = time.time()
        if now_s - self._stored_s.get(name, 0) > _RECORD_EVERY_S:
            self._stored_s[name] = now_s
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, self._store.record_last_use, {name: now_s})

    async def read(self) -> dict[str, float]:
        """Return when each name was last used, by this daemon or an earlier one."""
        return await asyncio.to_thread(self._store.read_last_use) | self._used_s

    async def close(self) -> None:
        """Store the times that have moved since they were stored."""
        if self._used_s != self._stored_s:
            await asyncio.to_thread(self._store.record_last_use, dict(self._used_s))


class Listing:
    """This describes a daemon's models, for `ListModels` and `ShowModel`, and loads none."""

    def __init__(self, served: ServedModels, registry: ModelRegistry, facts: FactsCache) -> None:
        self.last_use = LastUse(served.store)
        self._served, self._registry, self._facts = served, registry, facts

    async def answer(self, request: ListModels, *, may_manage: bool) -> Models:
        """Return the summaries of the served models, and any offers that the caller may have."""
        models, unserved = list(self._served.current()), []
        if request.offers and may_manage:
            library = await asyncio.to_thread(self._served.store.read)
            unserved = [name for name in library if name not in self._registry.entries]
            sources = {absolute_source(model.spec.source).lower() for model in models}
            for source in (await Packer(ListOllama()).result(list[str]))[:MAX_MODELS]:
                if (name := absolute_source(source)).lower() not in sources:
                    settings = self._served.settings
                    models.append(ServedModel.configure(name, ModelSettings(), settings, "ollama"))
        summaries = [
            msgspec.convert(each, ModelSummary, from_attributes=True)
            for each in await self.describe(models)
        ]
        return Models(request.id, summaries, unserved)

    async def describe(self, models: Sequence[ServedModel]) -> list[ModelDetails]:
        """Return the details of some models."""
        facts, used_s = (
            await self._facts.read([it.spec for it in models]),
            await self.last_use.read(),
        )
        return [
            self._details(model, known, used_s.get(model.name))
            for model, known in zip(models, facts, strict=True)
        ]

    def _details(self, model: ServedModel, facts: ModelFacts, used_s: float | None) -> ModelDetails:
        """Return one model's details."""
        entry = self._registry.entries.get(model.name)
        loaded, preset = entry and entry.model, model.preset_over(facts.preset)
        kind = loaded.kind if loaded else facts.kind
        spec = settled_spec(model.spec, preset, facts.context, pools=kind not in ("chat", None))
        context = min(spec.context or facts.context, spec.kv_tokens or math.inf)
        template, options = preset.chat_template or facts.template, _options_of(preset)
        memory_bytes, expires_s = 0, math.inf
        if entry and entry.processes and loaded:
            idle_s = 0 if entry.users else time.monotonic() - entry.used_s
            expires_s = time.time() + self._registry.idle_limit_s(entry) - idle_s
            memory_bytes = entry.processes.used_bytes
        identity = [facts.digest, spec.context, spec.kv, preset]
        return ModelDetails(
            name=model.name,
            kind=kind,
            size_bytes=facts.size_bytes,
            loaded=bool(loaded),
            source=model.spec.source,
            origin=model.origin,
            aliases=list(model.names[1:]),
            default=model == (models := self._served.current()).get(models.default),
            format=facts.format,
            quantisation=facts.quantisation,
            engine=loaded.choice.engine if loaded else facts.engine,
            family=facts.family,
            parameters=facts.parameters,
            context=loaded.context if loaded else int(context),
            capabilities=_capabilities(kind, template, can_infill=facts.can_infill),
            digest=hashlib.sha256(msgspec.msgpack.encode(identity)).hexdigest(),
            disk_bytes=facts.disk_bytes,
            memory_bytes=memory_bytes,
            modified_at=_iso_time(facts.modified_s),
            used_at=_iso_time(used_s),
            expires_at=_iso_time(expires_s),
            problem=facts.problem or (entry.failure if entry else ""),
            system=preset.system,
            template=template,
            options=options,
            files=facts.files,
        )


def _options_of(preset: Preset) -> dict[str, object]:
    """Return the defaults that a preset gives to a request's options."""
    options = {name: getattr(preset.sampling, name) for name in SAMPLING_SETTINGS}
    options |= {name: getattr(preset, name) for name in OPTION_SETTINGS}
    return {name: value for name, value in options.items() if value not in (None, ())}


def _capabilities(kind: str | None, template: str, *, can_infill: bool) -> list[str]:
    """Return what a model can do. One with any chat template is given tools, if need be as text."""
    if kind != "chat":
        return [kind] if kind else []
    has = {"tools": template, "thinking": reasoning_tags(template), "insert": can_infill}
    return ["completion", *(name for name in has if has[name])]


def _iso_time(seconds: float | None) -> str | None:
    """Return a time since the epoch in ISO 8601, or None if there is none or it is infinite."""
    if seconds is None or math.isinf(seconds):
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat()
