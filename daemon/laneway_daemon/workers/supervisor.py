"""Keeps one worker running, and carries plans and steps between it and its scheduler."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Protocol

from laneway_abi.errors import Error, Unavailable, WorkerFailed
from laneway_abi.processes.plans import (
    AllowDraw,
    AttachMasks,
    EngineInfo,
    RingRefused,
    Spellings,
    Stepped,
    TickEnded,
)
from laneway_abi.protocol.options import PRIORITIES
from laneway_abi.shared_memory.references import RingShape
from laneway_abi.shared_memory.regions import create_segment
from laneway_abi.shared_memory.rings import RingError, new_shape, ring_bytes
from laneway_daemon.backend import reportable
from laneway_daemon.observe.telemetry import Telemetry
from laneway_daemon.restarts import ChildDied, RestartLoop
from laneway_daemon.scheduler.crash_isolation import SOLO_DEATHS_TO_FAIL
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.scheduler import Scheduler
from laneway_daemon.workers.process import WorkerProcess
from laneway_daemon.workers.rings import LaneOutput
from laneway_daemon.workers.shared import LatencyDemand
from laneway_daemon.workers.time_sharing import TimeSharing

log = logging.getLogger(__name__)

_STARTS_TO_GIVE_UP = 5  # that end with no reason given, as when a worker is killed while it loads


class Owner(Protocol):
    """What a supervisor needs of the workers that it is part of."""

    spellings: Spellings | None

    def before_plan(self, supervisor: "Supervisor") -> None: ...
    def worker_changed(self) -> None: ...
    def deliver(self, job: Job, output: LaneOutput) -> None: ...
    def attach_logits(self, job: Job, shape: RingShape, read_fd: int) -> None: ...
    def fail(self, job: Job, error: Error) -> None: ...


Spawn = Callable[[Callable[[Stepped | TickEnded | RingRefused], None]], WorkerProcess]
LoadInto = Callable[[WorkerProcess, EngineInfo | None], Awaitable[EngineInfo | None]]


class Supervisor:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        owner: Owner,
        spawn: Spawn,
        telemetry: Telemetry,
        cores: TimeSharing,
        latency: LatencyDemand,
    ) -> None:
        self.scheduler, self.telemetry = scheduler, telemetry
        self.process: WorkerProcess | None = None
        self.info: EngineInfo | None = None  # of the first worker; every later one must match
        self.failure: str | None = None  # why no worker can start
        self.restart_loop = RestartLoop(name)
        self._name, self._owner, self._spawn = name, owner, spawn
        self._failed_starts = 0
        self._plan_due = False
        self._cores, self._latency = cores, latency
        self._turn_timer: asyncio.TimerHandle | None = None

    @property
    def ticking(self) -> bool:
        return bool(self.process and self.process.ticking)

    @property
    def urgency(self) -> int | None:
        jobs = self.scheduler.jobs if self.ready else ()
        return min(
            (PRIORITIES.index(job.priority) for job in jobs if not job.blocked), default=None
        )

    @property
    def ready(self) -> bool:
        return self.scheduler.lane_table is not None

    def spawn(self) -> WorkerProcess:
        """May be called before `run`, so that the worker's imports overlap other work."""
        self.process = self.process or self._spawn(self._on_event)
        return self.process

    async def run(self, load: LoadInto) -> None:
        self._cores.join(self)
        self._latency.watchers.append(self._show_latency)
        try:
            await self.restart_loop.run(partial(self._run_one_worker, load))
        finally:
            self._latency.watchers.remove(self._show_latency)
            self._cores.leave(self)
            self.scheduler.worker_died()
            if self.process:
                self.process.kill()

    async def _run_one_worker(self, load: LoadInto) -> None:
        """Start a worker and serve on it until it dies. Return only if the first cannot load."""
        refusal, began_s = None, time.monotonic()
        try:
            process = self.spawn()
            if info := await load(process, self.info):
                self.telemetry.loaded(began_s)
                self._serve(info)
                await process.gone()
            refusal = process.refusal
        except (ChildDied, OSError) as error:
            refusal = str(error)
        except Exception as error:  # of any kind, or the model would be loading for ever
            refusal = str(reportable(error))
        was_ready, culprits = self.ready, self.scheduler.worker_died()
        how = await self.stop(kill=refusal is not None)
        self._report_death(was_ready, culprits, how, refusal)
        if self.info or not self.failure:
            raise ChildDied(f"cannot start: {refusal}" if refusal else how)

    async def stop(self, *, kill: bool = True) -> str:
        process, self.process = self.process, None
        if not process:
            return "could not be started"
        if kill:
            process.kill()
        return await process.reap()

    def wake(self) -> None:
        """Something changed: have a new plan made, at the next step boundary."""
        if self.ticking:
            self.ask_yield()
        else:
            self.plan_soon()
        self._cores.changed()

    def allow_draw(self, job: Job) -> None:
        """Passes its next draw on, if it has a lane. Otherwise that goes with the lane."""
        lane = self.scheduler.lane_table.lanes.get(job) if self.scheduler.lane_table else None
        if self.process and lane and job.draw:
            self.process.send_to_hook(AllowDraw(lane.number, *job.draw))

    def ask_yield(self) -> None:
        assert self.process
        self.process.rings.signals.request_yield()
        self.telemetry.yield_asked()

    def plan_soon(self) -> None:
        """Later in this turn of the loop, to take in all that it brings."""
        if not self._plan_due:
            self._plan_due = True
            asyncio.get_running_loop().call_soon(self._plan_now)

    def _show_latency(self) -> None:
        if self.process and self.ready:
            self.process.rings.signals.latency_wanted = self._latency.wanted

    def _serve(self, info: EngineInfo) -> None:
        if self.info and info != self.info:
            raise Unavailable("the weights or Laneway itself changed on disk; restart the daemon")
        self.info, self.failure, self._failed_starts = info, None, 0
        self.scheduler.worker_started(info)
        self._show_latency()
        self._owner.worker_changed()

    def _report_death(
        self, was_ready: bool, culprits: list[Job], how: str, refusal: str | None
    ) -> None:
        self._failed_starts += not was_ready
        if refusal or self._failed_starts >= _STARTS_TO_GIVE_UP:
            self.failure = refusal or f"it {how} while loading"
        for job in culprits:
            reason = f"this request ran alone in a worker that {how}, {SOLO_DEATHS_TO_FAIL} times"
            self._owner.fail(job, WorkerFailed(f"{reason}; see the daemon's log"))
        self._owner.worker_changed()

    def _plan_now(self) -> None:
        self._plan_due = False
        try:
            self._plan()
        except Exception:
            # The two sides' books may now differ, and a new worker starts them afresh.
            log.exception("replacing %s after an internal error", self._name)
            if self.process:
                self.process.kill()

    def _plan(self) -> None:
        process = self.process
        if not (process and self.info and self.ready) or process.ticking:
            return
        self._owner.before_plan(self)
        if self._turn_timer:
            self._turn_timer.cancel()
        grant = self._cores.ask(self, time.monotonic())
        if grant.wait_s:
            self._turn_timer = asyncio.get_running_loop().call_later(grant.wait_s, self.plan_soon)
            return
        if not (decision := self.scheduler.plan(time.monotonic())):
            return
        if grant.one_step:
            decision = replace(decision, one_step=True)
        for lane in decision.opened:
            self.telemetry.opened(lane)
        rings: dict[Job, RingShape] = {}
        fds, refused = [], []
        with ExitStack() as stack:
            for job in (lane.job for lane in decision.opened if lane.job.logits_slots):
                shape = new_shape(job.logits_slots, self.info.vocabulary)
                try:
                    segment = stack.enter_context(closing(create_segment(ring_bytes(shape))))
                except Error as error:
                    refused.append((job, error))
                    continue
                self._owner.attach_logits(job, shape, segment.read_fd)
                rings[job] = shape
                fds.append(segment.write_fd)
            process.send(process.rings.plan(decision, rings, self._owner.spellings), fds)
        for lane in decision.opened:
            if masks := lane.job.masks:
                process.send_to_hook(AttachMasks(lane.number, masks.shape), [masks.read_fd])
                self.allow_draw(lane.job)
        for job, refusal in refused:
            self._owner.fail(job, refusal)

    def _on_event(self, event: Stepped | TickEnded | RingRefused) -> None:
        match event:
            case TickEnded():
                self.telemetry.tick_ended()
                self.scheduler.tick_ended(event.pages_used)
                self._plan()
                self._cores.changed()
            case RingRefused():
                self.telemetry.ring_failed()
            case Stepped():
                self.restart_loop.note_progress()
                self._cores.charge(self, event.ended_s - event.began_s)
                try:
                    self._record(event)
                except RingError:
                    self.telemetry.ring_failed()
                    raise  # which costs this worker

    def _record(self, event: Stepped) -> None:
        assert self.process
        for step in event.lanes:
            lane = self.scheduler.running(step.lane)
            output = self.process.rings.read(step, lane.job)
            self.telemetry.stepped(event, step, lane)
            self.scheduler.stepped(step, output.tokens, event.ended_s)
            self._owner.deliver(lane.job, output)
