"""A model's processes are started, loaded and stopped together."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import ModelSpec
from laneway_abi.pooling import Pooling
from laneway_abi.preset import Preset
from laneway_abi.processes.packer import PackedModel
from laneway_abi.processes.plans import EngineInfo
from laneway_abi.versions import RELEASE
from laneway_daemon.models import ServedModel
from laneway_daemon.packer import Packer, prepare_task
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.settings import Settings
from laneway_daemon.text.messages import TextInfo
from laneway_daemon.text.service import TextService
from laneway_daemon.weight_files import WeightFiles
from laneway_daemon.workers.pool import WorkerPool
from laneway_daemon.workers.shared import SharedResources
from laneway_daemon.workers.sizing import fixed_bytes, kv_budget_bytes, paged_out_bytes

log = logging.getLogger(__name__)

_DRAFT_KV_SHARE = 0.4  # a draft model's KV pool takes up to about this share of its weights


class ModelProcesses:
    """This starts and stops one model's workers and text processes, and counts their memory.

    `ModelRegistry` makes a new one each time that it loads the model.
    """

    def __init__(
        self, served: ServedModel, settings: Settings, shared: SharedResources, model_index: int
    ) -> None:
        self._served, self._spec = served, served.spec
        self._settings, self._model_count = settings, shared.model_count
        self._text = TextService(settings.template_timeout)
        self.workers = WorkerPool(served.name, settings, shared, model_index)
        self.packed: PackedModel | None = None
        self.weights: WeightFiles | None = None  # once the packer has found them
        self._draft_weights: WeightFiles | None = None
        self.fixed_bytes = self.kv_bytes = 0  # the memory that it has been promised

    @property
    def memory_bytes(self) -> int:
        """Return the memory that the model takes once its KV pools are full."""
        return self.fixed_bytes + self.kv_bytes

    @property
    def used_bytes(self) -> int:
        """Return about the memory that the model takes now, with the KV pages that are in use."""
        tables = [each.scheduler.lane_table for each in self.workers.supervisors]
        pages = [table.pages for table in tables if table]
        share = sum(it.used for it in pages) / max(1, sum(it.capacity for it in pages))
        return self.fixed_bytes + int(self.kv_bytes * share)

    async def load(
        self, packer: Packer | None, make_room: Callable[[int, int], Awaitable[int]]
    ) -> LoadedModel:
        """Have the packer prepare the weights, load them in every process, and return the model.

        A packer is started unless `packer` is given. `make_room` is passed the least bytes that the
        model needs and those that it wants. It frees the least or raises, and returns all that are
        free. What the weights leave of those sizes the KV pools.
        """
        workers = self._settings.workers
        if not self._spec.needs_llama_cpp:  # whose processes must inherit its files as they start
            self._text.spawn()
            for supervisor in self.workers.supervisors:
                supervisor.spawn()
        may_download = self._settings.on_demand and self._served.origin == "settings"
        download = "missing" if may_download else "never"
        task = prepare_task(self._settings, self._spec, download=download, yields_cpu=True)
        self.packed = packed = await (packer or Packer(task)).result()
        packed = replace(packed, preset=(preset := self._served.preset_over(packed.preset)))
        spec = settled_spec(self._spec, preset, packed.context, pools=bool(packed.pooling))
        spec = spec.on_engine(packed.choice.engine)
        self.weights = WeightFiles(packed)
        wanted_bytes = fixed_bytes(spec, packed, workers)
        room_bytes = await make_room(wanted_bytes - packed.pageable_bytes, wanted_bytes)
        self.fixed_bytes = wanted_bytes - paged_out_bytes(
            wanted_bytes, packed.pageable_bytes, room_bytes
        )
        on_disk = wanted_bytes - self.fixed_bytes
        if not packed.pooling:
            await self._add_draft(room_bytes - self.fixed_bytes, is_start=bool(packer))
        if on_disk:
            log.warning(
                "%s does not fit in memory, so about %d MB of its experts are read from disk as "
                "they are used, which is slow",
                spec.name,
                on_disk // 10**6,
            )
        budget_bytes = kv_budget_bytes(room_bytes - self.fixed_bytes, self._model_count, workers)
        self.kv_bytes = budget_bytes * workers

        # Both run to their end, so neither is left half started. The engine's reason comes first.
        engines, text = await asyncio.gather(
            self.workers.start(
                spec,
                packed,
                self.weights,
                budget_bytes,
                experts_fit=not on_disk,
                draft=self._draft_weights,
            ),
            self._text.start(packed, self.weights),
            return_exceptions=True,
        )
        self.weights.check_intact()  # which would be the cause of any other failure
        if isinstance(engines, BaseException):
            raise engines
        if isinstance(text, BaseException):
            raise text
        if not text.confined:
            log.warning(
                "the workers are not confined: this kernel does not offer Landlock and seccomp"
            )
        self.kv_bytes = sum(engine.kv_bytes for engine in engines)
        for warning in packed.preset.warnings:
            log.warning("%s: %s", spec.name, warning)
        model = LoadedModel(
            spec=spec,
            choice=packed.choice,
            is_gguf=bool(packed.gguf_files),
            preset=preset,
            fingerprint=_fingerprint(engines[0], text, preset, packed.pooling),
            context=_usable_context(spec, engines),
            engine_info=engines[0],
            text_info=text,
            workers=self.workers,
            text=self._text,
            pooling=packed.pooling,
            pooled_width=packed.pooled_width,
        )
        self.workers.spellings = model.spellings
        return model

    async def stop(self) -> None:
        """End all the model's processes."""
        await asyncio.gather(self.workers.stop(), self._text.stop())
        for files in filter(None, [self.weights, self._draft_weights]):
            files.close()

    async def _add_draft(self, room_bytes: int, *, is_start: bool) -> None:
        """Have the packer prepare any draft model. If that fails, the model is only slower."""
        if not (spec := self._spec.draft):
            return
        download = "missing" if is_start or self._settings.on_demand else "never"
        task = prepare_task(self._settings, spec, download=download, yields_cpu=True)
        try:
            packed: PackedModel = await Packer(task).result()
            size_bytes = int(packed.resident_bytes * (1 + _DRAFT_KV_SHARE * self._settings.workers))
            if packed.pooling:
                raise Unavailable("it is no chat model")
            if size_bytes > room_bytes:
                raise Unavailable("there is no memory left for it")
        except Unavailable as error:
            log.warning("the draft model %s is not used: %s", spec.source, error)
            return
        self._draft_weights = WeightFiles(packed)
        self.fixed_bytes += size_bytes


def settled_spec(spec: ModelSpec, preset: Preset, longest: int, *, pools: bool) -> ModelSpec:
    """Return a model's spec with its preset's context. `longest` is the model's own context.

    Models share `--context` and `--kv`, which suit a chat model. So for a model that pools,
    the first is only an upper bound, and the second does not apply.
    """
    spec = replace(spec, context=spec.context or preset.context)
    if pools:
        return replace(spec, context=min(spec.context or longest, longest), kv="f16")
    return spec


def _fingerprint(
    engine: EngineInfo, text: TextInfo, preset: Preset, pooling: Pooling | None
) -> str:
    """Return a hash of all that decides a model's replies, besides the request."""
    identity = [
        RELEASE,
        engine.fingerprint,
        text.fingerprint,
        replace(preset, warnings=()),
        pooling,
    ]
    return hashlib.sha256(msgspec.msgpack.encode(identity)).hexdigest()[:32]


def _usable_context(spec: ModelSpec, engines: list[EngineInfo]) -> int:
    """Return the engine's context, or less if some worker's KV pool cannot hold that much."""
    wanted = engines[0].context
    context = min(wanted, spec.kv_tokens or wanted, *(e.longest for e in engines))
    if context < wanted:
        log.warning("the context is %d tokens, not %d: the KV pool holds no more", context, wanted)
    return context
