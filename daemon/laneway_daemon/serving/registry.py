"""Each model that is served loads on first use, and unloads only while it is idle."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from laneway_abi.errors import Error, ModelNotFound, Overloaded, Unavailable, error_for
from laneway_abi.model_spec import EngineChoice, ModelSpec
from laneway_abi.protocol.records import ModelKind
from laneway_daemon.backend import reportable
from laneway_daemon.machine import Machine
from laneway_daemon.models import ModelSet, ServedModel
from laneway_daemon.packer import Packer
from laneway_daemon.restarts import ChildDied
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.serving.processes import ModelProcesses
from laneway_daemon.settings import Settings
from laneway_daemon.workers.shared import SharedResources

log = logging.getLogger("laneway")

DEFAULT_UNLOAD_AFTER_S = 300.0
PRESSURE_CHECK_S = 5.0
_SHORT_OF_MEMORY = 0.05  # memory is short when less than this share of it is available


@dataclass(eq=False)
class RegistryEntry:
    """This is `ModelRegistry`'s record of one served model, whether or not it is loaded.

    It holds the model's processes and its load task, how many requests are using it, when it was
    last used, and why its last load failed.
    """

    served: ServedModel
    index: int
    processes: ModelProcesses | None = None  # from the start of a load
    loading: asyncio.Task[LoadedModel | Error] | None = None  # it stays once it is done
    model: LoadedModel | None = None
    users: int = 0
    used_s: float = 0.0
    keep_alive_s: float | None = None  # a client's, which holds until the model unloads
    failure: str = ""  # why its last load failed
    choice: EngineChoice | None = None  # of its last load
    kind: ModelKind | None = None  # once its files have been read

    @property
    def spec(self) -> ModelSpec:
        """Return the model's spec."""
        return self.served.spec

    @property
    def is_busy(self) -> bool:
        """Return whether the model has an open request, or is loading."""
        return bool(self.users or (self.loading and not self.model))


class ModelRegistry:
    """This loads each of a daemon's models on first use, and unloads idle ones.

    `Service` owns it, and requests get their model through `use`. An idle model is unloaded after
    its idle time, or when another model or the machine needs its memory. A model that is removed or
    changed is retired: it takes no more requests, and is unloaded once its open ones have ended.
    """

    def __init__(self, settings: Settings, shared: SharedResources, machine: Machine) -> None:
        self.entries: dict[str, RegistryEntry] = {}
        self._retired: list[RegistryEntry] = []
        self._settings, self._shared, self._machine = settings, shared, machine
        self._timer: asyncio.TimerHandle | None = None
        self._check_at_s = math.inf
        self._stopping: set[asyncio.Task[None]] = set()

    @property
    def all_entries(self) -> list[RegistryEntry]:
        """Return the entries of the served models, and then those that are retired."""
        return [*self.entries.values(), *self._retired]

    def set_models(self, models: ModelSet) -> None:
        """Serve these models from now on. One that would run as it did stays loaded."""
        wanted = {model.name: model for model in models}
        for name, entry in list(self.entries.items()):
            if name not in wanted or wanted[name].behaviour != entry.served.behaviour:
                self._retired.append(self.entries.pop(name))
        for name, model in wanted.items():  # which also puts them in order
            entry = self.entries.pop(name) if name in self.entries else self._new_entry(model)
            self.entries[name], entry.served = entry, model
        self._shared.model_count = len(wanted)
        self._unload_expired()

    def renew(self, is_outdated: Callable[[RegistryEntry], bool]) -> None:
        """Retire the outdated models, so that their next requests load them from their files."""
        for name, entry in self.entries.items():
            if is_outdated(entry):
                self.entries[name] = self._new_entry(entry.served)
                self._retired.append(entry)
        self._unload_expired()

    @asynccontextmanager
    async def use(self, name: str, keep_alive_s: float | None = None) -> AsyncIterator[LoadedModel]:
        """Yield a model, loading it if need be, and keep it loaded during the `with` block.

        Raise Unavailable if it cannot load or its file was overwritten while in use, and Overloaded
        if busy models hold the memory that it needs. Cancelling the caller does not stop a load.
        """
        if not (entry := self.entries.get(name)):
            raise ModelNotFound.of_field("model", f"{name!r} is no longer served")
        if refusal := self._retire_if_overwritten(entry):
            raise refusal
        entry.users += 1
        if keep_alive_s is not None:
            entry.keep_alive_s = keep_alive_s if keep_alive_s >= 0 else math.inf
        try:
            outcome = await asyncio.shield(entry.loading or self.begin_load(name))
            if isinstance(outcome, Error):
                raise error_for(outcome.code, str(outcome))
            yield outcome
        finally:
            entry.users -= 1
            entry.used_s = time.monotonic()
            self._retire_if_overwritten(entry)
            self._unload_expired()

    def begin_load(
        self, name: str, packer: Packer | None = None
    ) -> asyncio.Task[LoadedModel | Error]:
        """Start loading a model, and return a task whose result is the model or its error.

        `packer` is one that was started for this model ahead of time, if there is one.
        """
        entry = self.entries[name]
        entry.processes = ModelProcesses(entry.served, self._settings, self._shared, entry.index)
        entry.loading = asyncio.create_task(self._load(entry, entry.processes, packer))
        return entry.loading

    async def unload_when_idle(self, name: str) -> int:
        """Unload a model now or once it is idle, and return its number of open requests."""
        entry = self.entries[name]
        if entry.loading:
            entry.keep_alive_s = 0
            self._unload_expired()
        await self.wait_for_unloads()
        return entry.users

    async def wait_for_unloads(self) -> None:
        """Wait until the processes of the models that have been unloaded are gone."""
        if self._stopping:
            await asyncio.wait(self._stopping)

    def idle_limit_s(self, entry: RegistryEntry) -> float:
        """Return how long a model may be idle before it is unloaded, which may be infinite."""
        if entry in self._retired:
            return 0
        if entry.keep_alive_s is not None:
            return entry.keep_alive_s
        if (limit_s := entry.served.unload_after_s) is None and len(self.entries) > 1:
            return DEFAULT_UNLOAD_AFTER_S
        return limit_s or math.inf

    async def stop(self) -> None:
        """Abandon the loads that are under way, and unload every model."""
        loads = [entry.loading for entry in self.all_entries if entry.loading]
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        for entry in self.all_entries:
            self._unload(entry)
        await asyncio.gather(*self._stopping)

    def _new_entry(self, model: ServedModel) -> RegistryEntry:
        """Return an entry for a model, with the lowest index that no other has."""
        taken = {entry.index for entry in self.all_entries}
        return RegistryEntry(model, next(i for i in itertools.count() if i not in taken))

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
            if not packer:  # or else the daemon logs it as it exits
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
        entry.kind, entry.used_s = model.kind, time.monotonic()
        self._unload_expired()
        return model

    def _unload(self, entry: RegistryEntry, why: str = "") -> None:
        """Mark a model as unloaded now, and stop its processes in the background."""
        processes = entry.processes
        entry.processes = entry.loading = entry.model = entry.keep_alive_s = None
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
        idle = (entry for entry in self.all_entries if entry.model and not entry.users)
        return sorted(idle, key=lambda entry: entry.used_s)

    def _room_bytes(self) -> int:
        """Return the bytes left for another model, by both the memory setting and free memory."""
        running = [entry.processes for entry in self.all_entries if entry.processes]
        fixed = sum(processes.fixed_bytes for processes in running)
        promised = sum(processes.memory_bytes for processes in running)
        return min(self._settings.memory_bytes - promised, self._machine.available_bytes() - fixed)

    async def _make_room(self, needed_bytes: int, wanted_bytes: int) -> int:
        """Unload idle models until `wanted_bytes` are free, if it can, and return the free bytes.

        If that would not free `needed_bytes`, nothing is unloaded. Overloaded is raised if models
        in use hold the memory, and Unavailable if the model could never fit.
        """
        while (room_bytes := self._room_bytes()) < wanted_bytes:
            held = {e: e.processes.memory_bytes for e in self.all_entries if e.processes}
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

    def _unload_expired(self) -> None:
        """Unload the models that have been idle for too long, and set the timer for the next."""
        now_s, due_s = time.monotonic(), math.inf
        for entry in self._idle_entries():
            if (expiry_s := entry.used_s + self.idle_limit_s(entry)) <= now_s:
                why = "it was removed or changed" if entry in self._retired else "it is idle"
                self._unload(entry, why)
            elif expiry_s < math.inf or len(self.entries) > 1:
                due_s = min(due_s, expiry_s, now_s + PRESSURE_CHECK_S)
        self._retired = [entry for entry in self._retired if entry.processes or entry.users]
        if due_s < self._check_at_s:
            if self._timer:
                self._timer.cancel()
            self._check_at_s = due_s
            self._timer = asyncio.get_running_loop().call_later(due_s - now_s, self._check_idle)

    def _check_idle(self) -> None:
        """Unload one idle model if memory is short, and any that have been idle for too long."""
        self._timer, self._check_at_s = None, math.inf
        idle, machine = self._idle_entries(), self._machine
        if idle and machine.available_bytes() < _SHORT_OF_MEMORY * machine.total_bytes():
            self._unload(idle[0], "the machine is short of memory")
        self._unload_expired()
