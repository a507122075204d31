"""A worker pool runs one model's jobs on all of that model's workers."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from laneway_abi.errors import Error, Unavailable, WorkerFailed
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.children import UNCONFINED
from laneway_abi.processes.packer import PackedModel
from laneway_abi.processes.plans import EngineInfo, Load, Spellings
from laneway_abi.protocol.records import WorkerUse
from laneway_abi.shared_memory.references import RingShape
from laneway_abi.versions import WORKER_PROTOCOL
from laneway_daemon.child import WORKER, ChildCommand
from laneway_daemon.machine import process_use
from laneway_daemon.observe.telemetry import Telemetry
from laneway_daemon.scheduler.job import AllowedDraw, Job
from laneway_daemon.scheduler.placement import choose_scheduler, jobs_without_lanes, steal_jobs
from laneway_daemon.scheduler.scheduler import Scheduler
from laneway_daemon.settings import Settings
from laneway_daemon.weight_files import WeightFiles
from laneway_daemon.workers.process import WorkerProcess
from laneway_daemon.workers.rings import LaneOutput, token_ring_shapes
from laneway_daemon.workers.shared import SharedResources
from laneway_daemon.workers.shedding import shed_prefixes
from laneway_daemon.workers.sizing import (
    CpuShare,
    decode_choices,
    llama_cpp_environment,
    thread_cpus,
)
from laneway_daemon.workers.supervisor import Supervisor

log = logging.getLogger("laneway")

_SAVING_AT_STOP_S = 5.0


class JobListener(Protocol):
    """This is the interface by which a `WorkerPool` delivers one job's output or its failure.

    A listener, such as a `Stream`, is passed to `WorkerPool.add` with its job.
    """

    def on_output(self, output: LaneOutput) -> None:
        """Handle the tokens, log-probabilities and any ending that one step gave the job."""

    def on_logits_ring(self, shape: RingShape, read_fd: int) -> None:
        """Handle the news that the job's logits go to a new ring, which `read_fd` opens."""

    def on_failure(self, error: Error) -> None:
        """Handle the error that ended the job, which the pool has already removed."""


@dataclass(slots=True)
class _Assignment:
    """This is `WorkerPool`'s record of one job: its worker's `Supervisor`, and its listener."""

    listener: JobListener
    supervisor: Supervisor


class WorkerPool:
    """A pool runs one model's jobs on its workers, with a `Supervisor` for each worker.

    It picks a worker for each job that is added, moves waiting jobs to workers with free lanes, and
    passes each job's output to its `JobListener`. `ModelProcesses` starts and stops it.
    """

    def __init__(
        self, model_name: str, settings: Settings, shared: SharedResources, model_index: int
    ) -> None:
        self.metrics, self.shares = shared.metrics, shared.shares
        self.spellings: Spellings | None = None  # once the text process has given them
        self._model_name, self._settings = model_name, settings
        self._weights: WeightFiles | None = None  # from `start` on
        self._shared, self._timeline = shared, shared.metrics.timeline
        self._commands = [ChildCommand(WORKER) for _ in self.shares]  # `start` may replace them
        self.supervisors = [self._new_supervisor(model_index, i) for i in range(settings.workers)]
        self._schedulers = [supervisor.scheduler for supervisor in self.supervisors]
        self._assignments: dict[Job, _Assignment] = {}
        self._changed, self._has_work = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def _new_supervisor(self, model_index: int, index: int) -> Supervisor:
        """Make the supervisor and the scheduler of the worker on one share of the CPUs."""
        settings, shared = self._settings, self._shared
        name = f"worker {index}"
        if shared.model_count > 1:
            name += f" of {self._model_name}"
        scheduler, number = Scheduler(shared.totals), model_index * settings.workers + index
        self._timeline.follow(scheduler, number, self._model_name)
        return Supervisor(
            name,
            scheduler,
            self,
            lambda on_event: WorkerProcess(
                name,
                self._commands[index],
                self.shares[index].cpus,
                settings.hang_timeout,
                on_event,
            ),
            Telemetry(number, shared.metrics, shared.trace),
            shared.time_sharing[index],
            shared.latency,
            shared.disk_cache,
        )

    @property
    def failure(self) -> str | None:
        """Return a message if every one of the workers has failed to start, or else None."""
        reasons = [supervisor.failure for supervisor in self.supervisors]
        return f"no worker can start: {reasons[0]}" if all(reasons) else None

    async def start(
        self,
        model: ModelSpec,
        packed: PackedModel,
        weights: WeightFiles,
        kv_budget_bytes: int,
        *,
        experts_fit: bool = True,
        draft: WeightFiles | None = None,
    ) -> list[EngineInfo]:
        """Start the workers, and return each one's `EngineInfo` once all have loaded the model.

        Raise Unavailable if any of them cannot. `kv_budget_bytes` is for each worker's KV pool.
        """
        settings, self._weights = self._settings, weights
        has_disk = await self._shared.disk_cache.is_on()
        if model.engine == "llama.cpp":
            if has_disk:
                log.info("%s runs on llama.cpp, and so without the disk cache", self._model_name)
            # One that was spawned ahead has confined itself without the GGUF's files.
            await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors))
            arguments = [UNCONFINED] if model.uses_gpu else weights.gguf_paths
            environment = partial(llama_cpp_environment, uses_gpu=model.uses_gpu)
            self._commands = [
                ChildCommand(WORKER, arguments, weights.gguf_fds, environment(share))
                for share in self.shares
            ]

        async def load(
            share: CpuShare, process: WorkerProcess, first: EngineInfo | None
        ) -> EngineInfo | None:
            """Load the model into a worker, and return its `EngineInfo`, or None if it ended.

            A replacement gets a KV pool of the size in `first`, the original worker's info.
            """
            weights.check_intact()
            describe = partial(
                Load,
                WORKER_PROTOCOL,
                model,
                weights.gguf_paths,
                share.threads,
                share.decode_threads,
                settings.lanes,
                settings.prefill_chunk,
                settings.speculate == "auto",
                kv_budget_bytes,
                pool_pages=first.pages if first else None,
                experts_fit=experts_fit,
                copies=has_disk and model.engine == "native" and not packed.pooling,
                drafts=bool(draft),
                decode_choices=decode_choices(share, settings, self._shared.machine),
                thread_cpus=thread_cpus(share, self._shared.machine),
            )
            context = model.context or packed.context
            shapes = token_ring_shapes(settings.lanes, context, packed.pooled_width)
            return await process.load(shapes, weights.fds[0], describe, draft.fds if draft else ())

        for supervisor, share in zip(self.supervisors, self.shares, strict=True):
            self._tasks.append(asyncio.create_task(supervisor.run(partial(load, share))))
        machine, keep_s = self._shared.machine, settings.keep_prefixes
        shedding = shed_prefixes(self.supervisors, machine, keep_s, self._has_work)
        self._tasks.append(asyncio.create_task(shedding))
        while not all(supervisor.info for supervisor in self.supervisors):
            await self._changed.wait()
            self._changed.clear()
            if reason := next((s.failure for s in self.supervisors if s.failure), None):
                raise Unavailable(reason)
        return [supervisor.info for supervisor in self.supervisors if supervisor.info]

    async def stop(self) -> None:
        """Give the workers a little time to save their sequences, and then kill them."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_AT_STOP_S):
                for supervisor in self.supervisors:
                    if supervisor.disk:
                        await supervisor.disk.saver.catch_up()
        for scheduler in self._schedulers:
            self._timeline.forget(scheduler)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors))

    def check_can_serve(self) -> None:
        """Raise WorkerFailed if no worker can start."""
        if reason := self.failure:
            raise WorkerFailed(reason)

    def add(self, job: Job, listener: JobListener, *, new_request: bool = True) -> None:
        """Queue a job on the best worker for it. With `new_request`, count it in the totals."""
        scheduler = choose_scheduler(job, self._schedulers)
        scheduler.add(job)
        supervisor = self.supervisors[self._schedulers.index(scheduler)]
        self._assignments[job] = _Assignment(listener, supervisor)
        self._shared.totals.requests += new_request
        self._has_work.set()
        self._timeline.moved()
        if job.settings.marks and not new_request and supervisor.ready:
            supervisor.wake_for_input(job)
        else:
            self.wake(job)
        if job.priority == "interactive":
            self._shared.latency.count_interactive(+1)

    def remove(self, job: Job, *, cancelled: bool = False) -> None:
        """Take a job off its worker, if it is still there, and stop calling its listener.

        `cancelled` says that the job is not finished, and adds a cancellation to the trace.
        """
        if assignment := self._assignments.pop(job, None):
            if cancelled:
                lane_table = assignment.supervisor.scheduler.lane_table
                assignment.supervisor.telemetry.cancelled(
                    lane_table.lanes.get(job) if lane_table else None
                )
            assignment.supervisor.scheduler.remove(job)
            self._timeline.moved()
            if job.settings.marks and not cancelled:
                assignment.supervisor.wake_for_input(job)
            else:
                assignment.supervisor.wake()
            if job.priority == "interactive":
                self._shared.latency.count_interactive(-1)

    def wake(self, job: Job) -> None:
        """Have a job's worker plan again, or every worker if its own is down."""
        if assignment := self._assignments.get(job):
            own = assignment.supervisor
            for supervisor in [own] if own.ready else self.supervisors:
                supervisor.wake()

    def allow_draw(self, job: Job, draw: AllowedDraw) -> None:
        """Let a controller's job sample its next token, under the token mask that `draw` names."""
        was_blocked, job.draw = job.blocked, draw
        if assignment := self._assignments.get(job):
            assignment.supervisor.allow_draw(job)
        if was_blocked:
            self.wake(job)

    def worker_use(self, job: Job) -> WorkerUse:
        """Return the total CPU time and the memory of a job's worker, or zeros if it has none."""
        assignment = self._assignments.get(job)
        process = assignment.supervisor.process if assignment else None
        return process_use(process.pid) if process else WorkerUse()

    def before_plan(self, supervisor: Supervisor) -> None:
        """Move other workers' waiting jobs to a worker that is about to plan, if it has room.

        It takes a dead worker's runnable jobs in any case. If it has more jobs than lanes itself,
        idle workers are woken to take some.
        """
        for job in steal_jobs(supervisor.scheduler, self._schedulers):
            self._assignments[job].supervisor = supervisor
        if jobs_without_lanes(supervisor.scheduler):
            for other in self.supervisors:
                if other.ready and not other.scheduler.jobs:
                    other.wake()

    def fail_if_overwritten(self) -> bool:
        """Fail every job if a file that the workers map has been written to, and say if it has."""
        try:
            if self._weights:
                self._weights.check_intact()
        except Unavailable as error:
            self._fail_all(str(error))
            return True
        return False

    def worker_changed(self) -> None:
        """React to a worker that has started or died, and fail all jobs if none can start."""
        self._changed.set()
        self._timeline.moved()
        self.fail_if_overwritten()  # a file that is cut kills the workers that read it
        if reason := self.failure:
            self._fail_all(reason)
        for supervisor in self.supervisors:
            supervisor.wake()

    def deliver(self, job: Job, output: LaneOutput) -> None:
        """Pass one step's output to the job's listener, unless the job has been removed."""
        if assignment := self._assignments.get(job):
            assignment.listener.on_output(output)

    def attach_logits(self, job: Job, shape: RingShape, read_fd: int) -> None:
        """Tell a job's listener about the new ring that carries its logits."""
        self._assignments[job].listener.on_logits_ring(shape, read_fd)

    def fail(self, job: Job, error: Error) -> None:
        """Remove a job, and give its listener the error."""
        if assignment := self._assignments.get(job):
            self.remove(job)
            assignment.listener.on_failure(error)

    def _fail_all(self, reason: str) -> None:
        """Fail every job with WorkerFailed."""
        for job in list(self._assignments):
            self.fail(job, WorkerFailed(reason))
