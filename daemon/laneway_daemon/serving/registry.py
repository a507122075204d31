"""Each model that the operator listed loads on first use, and unloads only while it is idle."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from laneway_abi.errors import Error, Overloaded, Unavailable, error_for
from laneway_abi.model_spec import EngineChoice, ModelSpec
from laneway_abi.protocol.records import ModelKind, ModelSummary
from laneway_daemon.backend import reportable
from laneway_daemon.machine import Machine
from laneway_daemon.packer import Packer, read_kind
from laneway_daemon.restarts import ChildDied
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.processes import ModelProcesses
from laneway_daemon.settings import Settings
from laneway_daemon.workers.shared import SharedResources

log = logging.getLogger("laneway")

DEFAULT_UNLOAD_AFTER_S = 300.0
PRESSURE_CHECK_S = 5.0
_READ_AGAIN_S = 60.0
_SHORT_OF_MEMORY = 0.05  # memory is short when less than this share of it is available


@dataclass(eq=False)
class RegistryEntry:
    """This is `ModelRegistry`'s record of one configured model, whether or not it is loaded.

    It holds the model's processes and its load task, how many requests are using it, when it was
    last used, and why its last load failed.
    """

    spec: ModelSpec
    index: int
    processes: ModelProcesses | None = None  # from the start of a load
    loading: asyncio.Task[LoadedModel | Error] | None = None  # it stays once it is done
    model: LoadedModel | None = None
    users: int = 0
    used_s: float = 0.0
    failure: str = ""  # why its last load failed
    choice: EngineChoice | None = None  # of its last load
    kind: ModelKind | None = None  # once its files have been read
    reading_kind: asyncio.Task[None] | None = None
    read_again_s: float = 0.0


class ModelRegistry:
    """This loads each of a daemon's configured models on first use, and unloads idle ones.

    `Service` owns it, and requests get their model through `use`. An idle model is unloaded after
    `--unload-after`, or when another model or the machine needs its memory.
    """

    def __init__(
        self,
        models: Sequence[ModelSpec],
        settings: Settings,
        shared: SharedResources,
        machine: Machine,
    ) -> None:
        self.entries = {spec.name: RegistryEntry(spec, i) for i, spec in enumerate(models)}
        self._settings, self._shared, self._machine = settings, shared, machine
        self._unload_after_s = settings.unload_after
        if settings.unload_after is None and len(models) > 1:
            self._unload_after_s = DEFAULT_UNLOAD_AFTER_S
        self._timer: asyncio.TimerHandle | None = None
        self._stopping: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, spec: ModelSpec) -> AsyncIterator[LoadedModel]:
        """Yield a model, loading it if need be, and keep it loaded during the `with` block.

        Raise Unavailable if it cannot load or its file was overwritten while in use, and Overloaded
        if busy models hold the memory that it needs. Cancelling the caller does not stop a load.
        """
        entry = self.entries[spec.name]
        if refusal := self._retire_if_overwritten(entry):
            raise refusal
        entry.users += 1
        try:
            outcome = await asyncio.shield(entry.loading or self.begin_load(spec))
            if isinstance(outcome, Error):
                raise error_for(outcome.code, str(outcome))
            yield outcome
        finally:
            entry.users -= 1
            self._retire_if_overwritten(entry)
            self._mark_used(entry)

    async def summaries(self) -> list[ModelSummary]:
        """Return every model's name and kind, having a packer read the kinds that are unknown.

        A model that could not be read is tried again after `_READ_AGAIN_S`, or when it loads.
        """
        for entry in self.entries.values():
            if not (entry.kind or entry.reading_kind) and time.monotonic() >= entry.read_again_s:
                entry.reading_kind = asyncio.create_task(self._read_kind(entry))
        if reads := [entry.reading_kind for entry in self.entries.values() if entry.reading_kind]:
            await asyncio.wait(reads)
        return [ModelSummary(name, entry.kind) for name, entry in self.entries.items()]

    async def _read_kind(self, entry: RegistryEntry) -> None:
        """Record a model's kind in its entry, if its files can be read."""
        with suppress(Unavailable, OSError):
            entry.kind = await read_kind(self._settings, entry.spec)
        entry.reading_kind, entry.read_again_s = None, time.monotonic() + _READ_AGAIN_S

    def begin_load(
        self, spec: ModelSpec, packer: Packer | None = None
    ) -> asyncio.Task[LoadedModel | Error]:
        """Start loading a model, and return a task whose result is the model or its error.

        `packer` is one that was started for this model ahead of time, if there is one.
        """
        entry = self.entries[spec.name]
        entry.processes = ModelProcesses(spec, self._settings, self._shared, entry.index)
        entry.loading = asyncio.create_task(self._load(entry, entry.processes, packer))
        return entry.loading

    async def stop(self) -> None:
        """Abandon the loads that are under way, and unload every model."""
        tasks = (task for e in self.entries.values() for task in (e.loading, e.reading_kind))
        loads = [task for task in tasks if task]
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        for entry in self.entries.values():
            self._unload(entry)
        await asyncio.gather(*self._stopping)

    async def _load(
        self, entry: RegistryEntry, processes: ModelProcesses, packer: Packer | None
    ) -> LoadedModel | Error:
        """Load a model and record the outcome in its entry, and return the model or the error.

        The error is returned and not raised: Overloaded if busy models hold the memory, and
        otherwise Unavailable.
        """
        try:
            model = await processes.load(packer, self._make_room)
        except Exception as error:  # of any kind, or the model would be loading for ever
            self._unload(entry)
            cause = error if isinstance(error, OSError | ChildDied) else reportable(error)
            reason = f"cannot load {entry.spec.name}: {cause}"
            if isinstance(error, Overloaded):
                return Overloaded(reason)
            if len(self.entries) > 1:  # with one model, the daemon logs it as it exits
                log.error("%s", reason)
            entry.failure = reason
            return Unavailable(reason)
        log.info(
            "serving %s, with a context of %d, on the %s engine because %s",
            entry.spec.name,
            model.context,
            *model.choice,
        )
        entry.model, entry.choice, entry.failure = model, model.choice, ""
        entry.kind = model.kind
        self._mark_used(entry)
        return model

    def _unload(self, entry: RegistryEntry, why: str = "") -> None:
        """Mark a model as unloaded now, and stop its processes in the background."""
        processes = entry.processes
        entry.processes = entry.loading = entry.model = None
        if why:
            log.info("unloading %s: %s", entry.spec.name, why)
        if processes:
            self._stopping.add(task := asyncio.create_task(processes.stop()))
            task.add_done_callback(self._stopping.discard)

    def _retire_if_overwritten(self, entry: RegistryEntry) -> Unavailable | None:
        """Unload a model if its files have been written to since it loaded, and return None.

        If requests are still using such a model, return the error for new ones instead. Those that
        were computing from an overwritten file are failed.
        """
        if entry.model and entry.processes and entry.processes.weights:
            try:
                entry.processes.weights.check_current()
            except Unavailable as refusal:
                if entry.users:
                    entry.model.workers.fail_if_overwritten()
                    return refusal
                self._unload(entry, "its file was overwritten")
        return None

    def _idle_entries(self) -> list[RegistryEntry]:
        """Return the loaded models that no request is using, the least recently used first."""
        idle = (entry for entry in self.entries.values() if entry.model and not entry.users)
        return sorted(idle, key=lambda entry: entry.used_s)

    def _room_bytes(self) -> int:
        """Return the bytes left for another model, by both the memory setting and free memory."""
        running = [entry.processes for entry in self.entries.values() if entry.processes]
        fixed = sum(processes.fixed_bytes for processes in running)
        promised = sum(processes.memory_bytes for processes in running)
        return min(self._settings.memory_bytes - promised, self._machine.available_bytes() - fixed)

    async def _make_room(self, needed_bytes: int, wanted_bytes: int) -> int:
        """Unload idle models until `wanted_bytes` are free, if it can, and return the free bytes.

        If that would not free `needed_bytes`, nothing is unloaded. Overloaded is raised if models
        in use hold the memory, and Unavailable if the model could never fit.
        """
        while (room_bytes := self._room_bytes()) < wanted_bytes:
            held = {e: e.processes.memory_bytes for e in self.entries.values() if e.processes}
            idle = self._idle_entries()
            if self._stopping:
                await asyncio.wait(self._stopping)
            elif room_bytes + sum(held[entry] for entry in idle) >= needed_bytes:
                if not idle:
                    break
                self._unload(idle[0], "another model needs its memory")
            elif room_bytes + sum(held.values()) >= needed_bytes:
                raise Overloaded(
                    "models that are in use hold the memory that it needs; try again shortly"
                )
            else:
                raise Unavailable(
                    f"it is too large for memory: it needs {needed_bytes / 1e6:,.0f} MB, and "
                    f"{max(0, room_bytes + sum(held.values())) / 1e6:,.0f} MB are available"
                )
        return room_bytes

    def _mark_used(self, entry: RegistryEntry) -> None:
        """Restart a model's idle time."""
        entry.used_s = time.monotonic()
        if not self._timer:
            self._schedule_idle_check()

    def _schedule_idle_check(self) -> None:
        """Set the timer for `_unload_idle`, unless there is no idle model that may be unloaded."""
        self._timer = None
        if (self._unload_after_s or len(self.entries) > 1) and self._idle_entries():
            delay_s = min(PRESSURE_CHECK_S, self._unload_after_s or PRESSURE_CHECK_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._unload_idle)

    def _unload_idle(self) -> None:
        """Unload the models that have been idle for too long, and one more if memory is short."""
        for entry in self._idle_entries():
            if self._unload_after_s and time.monotonic() - entry.used_s >= self._unload_after_s:
                self._unload(entry, "it is idle")
        idle, machine = self._idle_entries(), self._machine
        if idle and machine.available_bytes() < _SHORT_OF_MEMORY * machine.total_bytes():
            self._unload(idle[0], "the machine is short of memory")
        self._schedule_idle_check()
