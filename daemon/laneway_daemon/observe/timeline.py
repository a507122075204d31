"""Tells watchers where each request is and what its lane does. Unwatched, it records nothing."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from itertools import count, islice

from msgspec.structs import replace

from laneway_abi.errors import Overloaded, ShuttingDown
from laneway_abi.processes.plans import LaneStep, Stepped
from laneway_daemon.observe.updates import RequestUpdate, Stay, Steps, Update, Work, WorkerLanes
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.lane_table import Lane
from laneway_daemon.scheduler.scheduler import Scheduler

MAX_WATCHERS = 16
BACKLOG_UPDATES = 32  # that a slow watcher is owed; older ones are dropped
LISTED_WAITING = 16  # of a worker's queue; a request that has had a lane is always listed
_UPDATE_EVERY_S = 0.1
_SEAMLESS_MS = 3.0  # a shorter gap between two steps is only the worker's own bookkeeping


@dataclass(eq=False, slots=True)
class _Watcher:
    backlog: deque[Update] = field(default_factory=lambda: deque(maxlen=BACKLOG_UPDATES))
    news: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Track:
    """One request's way since the last update."""

    id: int
    stays: list[Stay] = field(default_factory=list)
    lane: Lane | None = None

    def move(self, stay: Stay, lane: Lane | None = None) -> None:
        if self.stays:
            self.stays[-1].ended_ms = stay.began_ms
        self.stays.append(stay)
        self.lane = lane

    def take_update(self, job: Job) -> RequestUpdate:
        stays, self.stays = self.stays, [replace(self.stays[-1], steps=[])]
        return RequestUpdate(
            self.id, job.priority, job.settings.prompt_tokens, job.generated, stays
        )


class Timeline:
    """It reads the schedulers when told that something moved, so they need not know of it."""

    def __init__(self) -> None:
        self._workers: dict[Scheduler, tuple[int, str]] = {}
        self._watchers: list[_Watcher] = []
        self._tracks: dict[Job, _Track] = {}
        self._ended: list[RequestUpdate] = []
        self._ids = count(1)
        self._epoch_s = time.monotonic()
        self._due: asyncio.TimerHandle | None = None
        self._closed = False

    def follow(self, scheduler: Scheduler, worker: int, model: str) -> None:
        self._workers[scheduler] = worker, model

    def forget(self, scheduler: Scheduler) -> None:
        self._workers.pop(scheduler, None)
        self.moved()

    def moved(self) -> None:
        """A request came, went or got a lane, or a worker started or died."""
        if self._watchers:
            self._survey()
            self._publish_soon()

    def stepped(self, event: Stepped, step: LaneStep, lane: Lane) -> None:
        """Before the scheduler records it."""
        if not (track := self._tracks.get(lane.job)):
            return
        kind: Work = "decode" if lane.decoding else "prefill"
        began_ms, ended_ms = self._ms(event.began_s), self._ms(event.ended_s)
        steps = track.stays[-1].steps
        if not steps or steps[-1].kind != kind or began_ms - steps[-1].ended_ms > _SEAMLESS_MS:
            steps.append(Steps(kind, began_ms, ended_ms, 0))
        steps[-1].ended_ms = ended_ms
        steps[-1].tokens += step.computed - lane.computed
        self._publish_soon()

    async def watch(self) -> AsyncGenerator[Update]:
        if self._closed:
            raise ShuttingDown("the daemon is shutting down; watch again once it is back")
        if len(self._watchers) >= MAX_WATCHERS:
            raise Overloaded(
                f"{MAX_WATCHERS} clients are watching the lanes, which is the limit; close one"
            )
        watcher = _Watcher()
        self._watchers.append(watcher)
        try:
            self._publish()
            while not self._closed:
                if watcher.backlog:
                    yield watcher.backlog.popleft()
                else:
                    watcher.news.clear()
                    await watcher.news.wait()
        finally:
            self._watchers.remove(watcher)
            if not self._watchers:
                self._cancel_due()
                self._tracks, self._ended = {}, []

    def close(self) -> None:
        self._closed = True
        for watcher in self._watchers:
            watcher.news.set()

    def _ms(self, monotonic_s: float) -> float:
        return round((monotonic_s - self._epoch_s) * 1000, 1)

    def _survey(self) -> None:
        """Lanes are given up first, so that a newcomer is shown in the lane that it took."""
        now_ms = self._ms(time.monotonic())
        seated = {scheduler: scheduler.lanes for scheduler in self._workers}
        self._release({lane.job: lane for lanes in seated.values() for lane in lanes}, now_ms)
        for scheduler, lanes in seated.items():
            self._seat(self._workers[scheduler][0], lanes, now_ms)
            for job in islice(scheduler.waiting, LISTED_WAITING):
                if not (track := self._track(job)).stays:
                    track.move(Stay("queued" if job.lane_given_s is None else "preempted", now_ms))

    def _release(self, lanes: dict[Job, Lane], now_ms: float) -> None:
        for job, track in list(self._tracks.items()):
            if job not in lanes and not any(job in each.waiting for each in self._workers):
                track.stays[-1].ended_ms = now_ms
                self._ended.append(self._tracks.pop(job).take_update(job))
            elif track.lane and track.lane is not lanes.get(job):
                track.move(Stay("preempted", now_ms))

    def _seat(self, worker: int, lanes: list[Lane], now_ms: float) -> None:
        """The scheduler's lanes are numbered by sequence, so here each gets the first free row."""
        tracks = {lane: self._track(lane.job) for lane in lanes}
        taken = {track.stays[-1].lane for track in tracks.values() if track.lane}
        free = (row for row in count() if row not in taken)
        for lane, track in tracks.items():
            if not track.lane:
                track.move(Stay("lane", now_ms, worker=worker, lane=next(free)), lane)

    def _track(self, job: Job) -> _Track:
        if job not in self._tracks:
            self._tracks[job] = _Track(next(self._ids))
        return self._tracks[job]

    def _publish_soon(self) -> None:
        if not self._due:
            self._due = asyncio.get_running_loop().call_later(_UPDATE_EVERY_S, self._publish)

    def _cancel_due(self) -> None:
        if self._due:
            self._due.cancel()
        self._due = None

    def _publish(self) -> None:
        self._cancel_due()
        self._survey()
        update = Update(
            self._ms(time.monotonic()),
            [WorkerLanes(*named, each.max_lanes) for each, named in self._workers.items()],
            sum(len(scheduler.waiting) for scheduler in self._workers),
            [*self._ended, *(track.take_update(job) for job, track in self._tracks.items())],
        )
        self._ended = []
        for watcher in self._watchers:
            watcher.backlog.append(update)
            watcher.news.set()
