"""A supervisor keeps one worker running, and connects it to its scheduler."""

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
from laneway_daemon.disk_cache.cache import DiskCache
from laneway_daemon.disk_cache.tier import DiskTier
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

# Failed starts in a row that give no reason, as when a worker is killed while it loads.
_STARTS_TO_GIVE_UP = 5


class PoolCallbacks(Protocol):
    """This is the interface by which a `Supervisor` calls the `WorkerPool` that owns it.

    Through it the supervisor delivers jobs' output and failures, reports that its worker started or
    died, and lets the pool move waiting jobs before each plan.
    """

    spellings: Spellings | None

    def before_plan(self, supervisor: "Supervisor") -> None:
        """Move waiting jobs between workers, just before this supervisor makes a plan."""

    def worker_changed(self) -> None:
        """Take note that a worker has become ready, has died, or has failed to start."""

    def fail_if_overwritten(self) -> bool:
        """Fail every job if the weights have been written to, and return whether they have."""

    def deliver(self, job: Job, output: LaneOutput) -> None:
        """Pass the output of one step to a job's listener."""

    def attach_logits(self, job: Job, shape: RingShape, read_fd: int) -> None:
        """Give a job's listener the ring to which the worker will write its logits."""

    def fail(self, job: Job, error: Error) -> None:
        """Remove a job, and give its listener the error."""


Spawn = Callable[[Callable[[Stepped | TickEnded | RingRefused], None]], WorkerProcess]
LoadModel = Callable[[WorkerProcess, EngineInfo | None], Awaitable[EngineInfo | None]]


class Supervisor:
    """A supervisor keeps one worker running, and starts a new `WorkerProcess` when it dies.

    It sends the worker the plans of its `Scheduler`, records each step there, and passes the output
    to the `WorkerPool` that made it. Jobs carry on in the new process, unless they keep killing it.
    """

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        pool: PoolCallbacks,
        spawn: Spawn,
        telemetry: Telemetry,
        time_sharing: TimeSharing,
        latency: LatencyDemand,
        disk_cache: DiskCache,
    ) -> None:
        self.scheduler, self.telemetry = scheduler, telemetry
        self.process: WorkerProcess | None = None
        self.info: EngineInfo | None = None  # of the first worker; every later one must match
        self.failure: str | None = None  # why no worker can start
        self.restart_loop = RestartLoop(name)
        self._name, self._pool, self._spawn = name, pool, spawn
        self._failed_starts = 0
        self._plan_due = False
        self._time_sharing, self._latency = time_sharing, latency
        self._permit_timer: asyncio.TimerHandle | None = None
        self._disk_cache = disk_cache
        self.disk: DiskTier | None = None  # while a worker that has the disk cache is ready

    @property
    def ticking(self) -> bool:
        """Return whether the worker is in the middle of a tick."""
        return bool(self.process and self.process.ticking)

    @property
    def top_priority(self) -> int | None:
        """Return the priority of the best runnable job, 0 being interactive, or None for no job."""
        jobs = self.scheduler.runnable_jobs if self.ready else ()
        return min((PRIORITIES.index(job.priority) for job in jobs), default=None)

    @property
    def ready(self) -> bool:
        """Return whether a worker is running and has loaded the model."""
        return self.scheduler.lane_table is not None

    def spawn(self) -> WorkerProcess:
        """Start a worker process unless there is one, and return it.

        This may be called before `run`, so that the worker's imports overlap other work.
        """
        self.process = self.process or self._spawn(self._on_event)
        return self.process

    async def run(self, load: LoadModel) -> None:
        """Start a worker, load it with `load`, and replace it whenever it dies, until cancelled.

        Return, with `failure` set, only if no worker has ever loaded and none can.
        """
        self._time_sharing.join(self)
        self._latency.watchers.append(self._signal_latency)
        try:
            await self.restart_loop.run(partial(self._run_one_worker, load))
        finally:
            self._latency.watchers.remove(self._signal_latency)
            self._time_sharing.leave(self)
            self.scheduler.worker_died()
            if self.process:
                self.process.kill()

    async def _run_one_worker(self, load: LoadModel) -> None:
        """Start a worker and serve on it until it dies, and then raise ChildDied to get another.

        Return only if no worker has ever loaded and this one cannot.
        """
        refusal, began_s = None, time.monotonic()
        try:
            process = self.spawn()
            if info := await load(process, self.info):
                self.telemetry.loaded(began_s)
                self._start_serving(process, info)
                await process.gone()
            refusal = process.refusal
        except (ChildDied, OSError) as error:
            refusal = str(error)
        except Exception as error:  # of any kind, or the model would be loading for ever
            refusal = str(reportable(error))
        finally:
            if self.disk:
                self.disk.close()
            self.disk = None
        was_ready, culprits = self.ready, self.scheduler.worker_died()
        how = await self.stop(kill=refusal is not None)
        self._report_death(was_ready, culprits, how, refusal)
        if self.info or not self.failure:
            raise ChildDied(f"cannot start: {refusal}" if refusal else how)

    async def stop(self, *, kill: bool = True) -> str:
        """End the worker's process, at once if `kill` is set, and return how it ended."""
        process, self.process = self.process, None
        if not process:
            return "could not be started"
        if kill:
            process.kill()
        return await process.reap()

    def wake(self) -> None:
        """Have a new plan made at the next step boundary, because the jobs have changed."""
        if self.ticking:
            self.ask_yield()
        else:
            self.plan_soon()
        self._time_sharing.wake_waiters()

    def wake_for_input(self, job: Job) -> None:
        """Do as `wake` does as one of a request's many inputs comes or goes, but let a tick go on.

        A tick is still ended if it has work of another priority, which the input might outrank.
        """
        if not self.ticking or any(other.priority != job.priority for other in self.scheduler.jobs):
            self.wake()

    def allow_draw(self, job: Job) -> None:
        """Send the worker the controller's mask for a job's next token, if the job has a lane.

        Otherwise the mask is sent when the job gets one.
        """
        lane = self.scheduler.lane_table.lanes.get(job) if self.scheduler.lane_table else None
        if self.process and lane and job.draw and not lane.reading_to:
            self.process.send_to_hook(AllowDraw(lane.number, *job.draw))

    def ask_yield(self) -> None:
        """Ask the worker to end its tick at the next step boundary."""
        assert self.process
        self.process.rings.signals.request_yield()
        self.telemetry.yield_asked()

    def plan_soon(self) -> None:
        """Schedule one plan for the event loop's next pass, however often this is called first."""
        if not self._plan_due:
            self._plan_due = True
            asyncio.get_running_loop().call_soon(self._plan_now)

    def _signal_latency(self) -> None:
        """Copy the current demand for low latency to the worker's shared signals."""
        if self.process and self.ready:
            self.process.rings.signals.latency_wanted = self._latency.wanted

    def _start_serving(self, process: WorkerProcess, info: EngineInfo) -> None:
        """Mark a newly loaded worker as ready for plans, and tell the pool.

        Raise Unavailable if its `EngineInfo` differs from that of the first worker.
        """
        if self.info and info != self.info:
            raise Unavailable("the weights or Laneway itself changed on disk; restart the daemon")
        self.info, self.failure, self._failed_starts = info, None, 0
        self.scheduler.worker_started(info)
        if process.copier_socket:
            self.disk = DiskTier(
                self._disk_cache,
                process.copier_socket,
                self.scheduler,
                info,
                patience_s=process.hang_timeout_s,
                is_busy=self._time_sharing.is_busy,
                is_sound=lambda: not self._pool.fail_if_overwritten(),
                wake=self.wake,
                kill=process.kill,
            )
        self._signal_latency()
        self._pool.worker_changed()

    def _report_death(
        self, was_ready: bool, culprits: list[Job], how: str, refusal: str | None
    ) -> None:
        """Tell the pool that the worker died, and fail the jobs that keep killing it.

        If the worker refused to load, or too many have died while loading, `failure` is set.
        """
        self._failed_starts += not was_ready
        if refusal or self._failed_starts >= _STARTS_TO_GIVE_UP:
            self.failure = refusal or f"it {how} while loading"
        for job in culprits:
            reason = f"this request ran alone in a worker that {how}, {SOLO_DEATHS_TO_FAIL} times"
            self._pool.fail(job, WorkerFailed(f"{reason}; see the daemon's log"))
        self._pool.worker_changed()

    def _plan_now(self) -> None:
        """Make the plan that `plan_soon` put off, and kill the worker if that raises."""
        self._plan_due = False
        try:
            self._plan()
        except Exception:
            # The daemon's and the worker's records may now differ, and a new worker resets both.
            log.exception("replacing %s after an internal error", self._name)
            if self.process:
                self.process.kill()

    def _plan(self) -> None:
        """Send the worker its next plan, if it is idle, may use the cores, and has work.

        A newly opened lane also gets its logits ring or its controller's ring of masks here. If
        `TimeSharing` says to wait, a timer is set to try again.
        """
        process = self.process
        if not (process and self.info and self.ready) or process.ticking:
            return
        self._pool.before_plan(self)
        if self._permit_timer:
            self._permit_timer.cancel()
        permit = self._time_sharing.request_tick(self, time.monotonic())
        if permit.wait_s:
            self._permit_timer = asyncio.get_running_loop().call_later(
                permit.wait_s, self.plan_soon
            )
            return
        if not (outline := self.scheduler.plan(time.monotonic())):
            return
        if permit.one_step:
            outline = replace(outline, one_step=True)
        for lane in outline.opened:
            self.telemetry.opened(lane)
        rings: dict[Job, RingShape] = {}
        fds, refused = [], []
        with ExitStack() as stack:
            for job in (lane.job for lane in outline.opened if lane.job.logits_slots):
                shape = new_shape(job.logits_slots, self.info.vocabulary)
                try:
                    segment = stack.enter_context(closing(create_segment(ring_bytes(shape))))
                except Error as error:
                    refused.append((job, error))
                    continue
                self._pool.attach_logits(job, shape, segment.read_fd)
                rings[job] = shape
                fds.append(segment.write_fd)
            process.send(process.rings.plan(outline, rings, self._pool.spellings), fds)
        for lane in outline.opened:
            if masks := lane.job.masks:
                process.send_to_hook(AttachMasks(lane.number, masks.shape), [masks.read_fd])
                self.allow_draw(lane.job)
        for lane in outline.reads:
            assert self.disk
            self.disk.read(lane)
        for job, refusal in refused:
            self._pool.fail(job, refusal)

    def _on_event(self, event: Stepped | TickEnded | RingRefused) -> None:
        """Handle a worker's `Stepped`, `TickEnded` or `RingRefused` message.

        A step's output is delivered, the end of a tick leads to the next plan, and a refused ring
        reference is counted in the metrics.
        """
        match event:
            case TickEnded():
                self.telemetry.tick_ended()
                self.scheduler.tick_ended(event.pages_used)
                self._plan()
                self._time_sharing.wake_waiters()
                if self.disk:
                    self.disk.saver.wake()
            case RingRefused():
                self.telemetry.ring_failed()
            case Stepped():
                self.restart_loop.note_progress()
                self._time_sharing.charge(self, event.ended_s - event.began_s)
                try:
                    self._record_step(event)
                except RingError:
                    self.telemetry.ring_failed()
                    raise  # which closes the link, so the worker is replaced

    def _record_step(self, event: Stepped) -> None:
        """Read each lane's output of a step, record it in the scheduler, and deliver it."""
        assert self.process
        self._pool.fail_if_overwritten()  # after the step, since a write may come during it
        if self.disk:
            self.disk.reader.record_step(event)
        for step in event.lanes:
            lane = self.scheduler.running(step.lane)
            output = self.process.rings.read(step, lane.job)
            self.telemetry.record_step(event, step, lane)
            self.scheduler.stepped(step, output.tokens, event.ended_s)
            self._pool.deliver(lane.job, output)
