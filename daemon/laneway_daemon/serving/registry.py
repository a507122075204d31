"""The models that the operator listed. Each loads on first use, and unloads only while idle."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from laneway_abi.errors import Error, ModelNotFound, Overloaded, Unavailable, error_for
from laneway_daemon.machine import Machine
from laneway_daemon.packer import Packer
from laneway_daemon.serving.instance import Instance
from laneway_daemon.settings import Settings
from laneway_daemon.workers.shared import SharedResources

log = logging.getLogger("laneway")

DEFAULT_UNLOAD_AFTER_S = 300.0
PRESSURE_CHECK_S = 5.0
_SHORT_OF_MEMORY = 0.05  # of the machine's


@dataclass(eq=False)
class Listing:
    name: str
    index: int
    instance: Instance | None = None
    loading: asyncio.Task[Instance | Error] | None = None  # of `instance`; done once it is loaded
    users: int = 0
    used_s: float = 0.0
    failure: str = ""  # of its last load

    @property
    def idle(self) -> bool:
        return bool(self.instance and self.instance.model) and not self.users


class ModelRegistry:
    def __init__(self, settings: Settings, shared: SharedResources, machine: Machine) -> None:
        self.listings = {name: Listing(name, i) for i, name in enumerate(settings.model)}
        self._settings, self._shared, self._machine = settings, shared, machine
        self._unload_after_s = settings.unload_after
        if settings.unload_after is None and len(self.listings) > 1:
            self._unload_after_s = DEFAULT_UNLOAD_AFTER_S
        self._timer: asyncio.TimerHandle | None = None
        self._stopping: set[asyncio.Task[None]] = set()

    def find(self, name: str | None) -> Listing:
        """A client's name is only ever looked up here, so it can open nothing else."""
        if name is None and len(self.listings) == 1:
            name = self._settings.model[0]
        if name not in self.listings:
            names = ", ".join(map(repr, self.listings))
            advice = "name one of them" if len(self.listings) > 1 else "name that, or none"
            raise ModelNotFound.of_field("model", f"this daemon serves {names}; {advice}")
        return self.listings[name]

    @asynccontextmanager
    async def use(self, listing: Listing) -> AsyncIterator[Instance]:
        """A load goes on when the request that began it is cancelled."""
        listing.users += 1
        try:
            loading = listing.loading or self.begin_load(
                listing, Packer(self._settings, listing.name)
            )
            if isinstance(outcome := await asyncio.shield(loading), Error):
                raise error_for(outcome.code, str(outcome))
            yield outcome
        finally:
            listing.users -= 1
            self._touch(listing)

    def begin_load(self, listing: Listing, packer: Packer) -> asyncio.Task[Instance | Error]:
        listing.instance = Instance(self._settings, self._shared, listing.index)
        listing.loading = asyncio.create_task(self._load(listing, listing.instance, packer))
        return listing.loading

    async def stop(self) -> None:
        loads = [listing.loading for listing in self.listings.values() if listing.loading]
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        for listing in self.listings.values():
            self._unload(listing)
        await asyncio.gather(*self._stopping)

    async def _load(self, listing: Listing, instance: Instance, packer: Packer) -> Instance | Error:
        try:
            model = await instance.load(packer, self._make_room)
        except (Error, OSError) as error:
            self._unload(listing)
            reason = f"cannot load {listing.name}: {error}"
            if isinstance(error, Overloaded):
                return Overloaded(reason)
            if len(self.listings) > 1:  # or the daemon says it, as it exits
                log.error("%s", reason)
            listing.failure = reason
            return Unavailable(reason)
        log.info("serving %s, with a context of %d", listing.name, model.context)
        listing.failure = ""
        self._touch(listing)
        return instance

    def _unload(self, listing: Listing, why: str = "") -> None:
        instance, listing.instance, listing.loading = listing.instance, None, None
        if why:
            log.info("unloading %s: %s", listing.name, why)
        if instance:
            self._stopping.add(task := asyncio.create_task(instance.stop()))
            task.add_done_callback(self._stopping.discard)

    def _idle(self) -> list[Listing]:
        """The least recently used first."""
        return sorted((x for x in self.listings.values() if x.idle), key=lambda x: x.used_s)

    def _room_bytes(self) -> int:
        instances = [x.instance for x in self.listings.values() if x.instance]
        fixed = sum(instance.fixed_bytes for instance in instances)
        promised = fixed + sum(instance.kv_bytes for instance in instances)
        return min(self._settings.memory_bytes - promised, self._machine.available_bytes() - fixed)

    async def _make_room(self, needed_bytes: int) -> int:
        """Nothing is unloaded for a model that would still not fit."""
        while (room_bytes := self._room_bytes()) < needed_bytes:
            held = {
                x: i.fixed_bytes + i.kv_bytes for x in self.listings.values() if (i := x.instance)
            }
            idle = self._idle()
            if self._stopping:
                await asyncio.wait(self._stopping)
            elif room_bytes + sum(held[x] for x in idle) >= needed_bytes:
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
        return room_bytes - needed_bytes

    def _touch(self, listing: Listing) -> None:
        listing.used_s = time.monotonic()
        if not self._timer:
            self._schedule_sweep()

    def _schedule_sweep(self) -> None:
        """No timer runs unless there is an idle model that may be unloaded."""
        self._timer = None
        if (self._unload_after_s or len(self.listings) > 1) and self._idle():
            delay_s = min(PRESSURE_CHECK_S, self._unload_after_s or PRESSURE_CHECK_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._sweep)

    def _sweep(self) -> None:
        for listing in self._idle():
            if self._unload_after_s and time.monotonic() - listing.used_s >= self._unload_after_s:
                self._unload(listing, "it is idle")
        idle, machine = self._idle(), self._machine
        if idle and machine.available_bytes() < _SHORT_OF_MEMORY * machine.total_bytes():
            self._unload(idle[0], "the machine is short of memory")
        self._schedule_sweep()
