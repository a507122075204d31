"""The timeline tells watchers where each request is, and what its lane is doing."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from itertools import count, islice

from msgspec.structs import replace

from laneway_abi.errors import Overloaded, ShuttingDown
from laneway_abi.processes.plans import LaneStep, Stepped
from laneway_daemon.observe.updates import Stay, Steps, TimelineEntry, Update, WorkerLanes
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.lane_table import Lane
from laneway_daemon.scheduler.scheduler import Scheduler

MAX_WATCHERS = 16
BACKLOG_UPDATES = 32  # the most that are kept for a slow watcher; older ones are dropped
LISTED_WAITING = 16  # of a worker's queue; a request that has had a lane is always listed
_UPDATE_EVERY_S = 0.1
_SEAMLESS_MS = 3.0  # a shorter gap between two steps is only the worker's own bookkeeping


@dataclass(eq=False, slots=True)
class _Watcher:
    """This holds the unread updates of one caller of `Timeline.watch`, and an event to wake it.

    Beyond `BACKLOG_UPDATES`, the oldest update is dropped.
    """

    backlog: deque[Update] = field(default_factory=lambda: deque(maxlen=BACKLOG_UPDATES))
    news: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Track:
    """This is `Timeline`'s record of when one job was queued, in a lane or preempted.

    It covers the time since the last update, and `take_update` turns it into a `TimelineEntry`.
    """

    id: int
    stays: list[Stay] = field(default_factory=list)
    lane: Lane | None = None

    def move(self, stay: Stay, lane: Lane | None = None) -> None:
        """End the job's current `Stay` and begin `stay`, with `lane` as the lane it now holds."""
        if self.stays:
            self.stays[-1].ended_ms = stay.began_ms
        self.stays.append(stay)
        self.lane = lane

    def take_update(self, job: Job) -> TimelineEntry:
        """Return the job's `TimelineEntry` for an update, and forget all but its current state."""
        stays, self.stays = self.stays, [replace(self.stays[-1], steps=[])]
        return TimelineEntry(
            self.id, job.priority, job.settings.prompt_tokens, job.generated, stays
        )


class Timeline:
    """This publishes the `Update`s from which the web page draws the lanes and the queue.

    It reads every worker's `Scheduler` when `moved` is called, and is told of each step. Clients
    read it through `watch`, and while there are none it records nothing.
    """

    def __init__(self) -> None:
        self._workers: dict[Scheduler, tuple[int, str]] = {}
        self._watchers: list[_Watcher] = []
        self._tracks: dict[Job, _Track] = {}
        self._ended: list[TimelineEntry] = []
        self._ids = count(1)
        self._epoch_s = time.monotonic()
        self._publish_timer: asyncio.TimerHandle | None = None
        self._closed = False

    def follow(self, scheduler: Scheduler, worker: int, model: str) -> None:
        """Start showing a scheduler's jobs, under its worker's number and its model's name."""
        self._workers[scheduler] = worker, model

    def forget(self, scheduler: Scheduler) -> None:
        """Stop showing a scheduler, whose model is being unloaded."""
        self._workers.pop(scheduler, None)
        self.moved()

    def moved(self) -> None:
        """Read again which jobs are queued or in lanes, and schedule an update, if anyone watches.

        Call this when a job comes, goes or gets a lane, and when a worker starts or dies.
        """
        if self._watchers:
            self._update_tracks()
            self._publish_soon()

    def record_step(self, event: Stepped, step: LaneStep, lane: Lane) -> None:
        """Record a lane's part of a step for the timeline's watchers, if there are any.

        Prefill steps with no gap between them are merged, as are decode steps. Call this before
        `Scheduler.stepped`, since it reads the lane's length from before the step.
        """
        if not (track := self._tracks.get(lane.job)):
            return
        kind = lane.work
        began_ms, ended_ms = self._to_ms(event.began_s), self._to_ms(event.ended_s)
        steps = track.stays[-1].steps
        if not steps or steps[-1].kind != kind or began_ms - steps[-1].ended_ms > _SEAMLESS_MS:
            steps.append(Steps(kind, began_ms, ended_ms, 0))
        steps[-1].ended_ms = ended_ms
        steps[-1].tokens += step.computed - lane.computed
        self._publish_soon()

    async def watch(self) -> AsyncGenerator[Update]:
        """Yield a snapshot of the lanes and the queue now, and more as they change, until shutdown.

        Changes are gathered for 0.1 s, and a slow reader misses some snapshots. Raise Overloaded if
        `MAX_WATCHERS` are watching already, and ShuttingDown if `close` has been called.
        """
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
                self._cancel_publish()
                self._tracks, self._ended = {}, []

    def close(self) -> None:
        """End every watch and refuse new ones, as the daemon stops."""
        self._closed = True
        for watcher in self._watchers:
            watcher.news.set()

    def _to_ms(self, monotonic_s: float) -> float:
        """Convert a monotonic time to milliseconds since the timeline began."""
        return round((monotonic_s - self._epoch_s) * 1000, 1)

    def _update_tracks(self) -> None:
        """Read the schedulers, and record which jobs are now queued, in a lane, preempted or gone.

        Departures come first, so that a newcomer is shown in the lane that it took.
        """
        now_ms = self._to_ms(time.monotonic())
        by_scheduler = {scheduler: scheduler.lanes for scheduler in self._workers}
        self._record_departures(
            {lane.job: lane for lanes in by_scheduler.values() for lane in lanes}, now_ms
        )
        for scheduler, lanes in by_scheduler.items():
            self._record_new_lanes(self._workers[scheduler][0], lanes, now_ms)
            for job in islice(scheduler.waiting, LISTED_WAITING):
                if not (track := self._track_of(job)).stays:
                    track.move(Stay("queued" if job.lane_given_s is None else "preempted", now_ms))

    def _record_departures(self, lanes: dict[Job, Lane], now_ms: float) -> None:
        """Record which jobs have ended or been preempted, given the `lanes` that are held now."""
        for job, track in list(self._tracks.items()):
            if job not in lanes and not any(job in each.waiting for each in self._workers):
                track.stays[-1].ended_ms = now_ms
                self._ended.append(self._tracks.pop(job).take_update(job))
            elif track.lane and track.lane.reading_to and job in lanes:
                track.lane = lanes[job]  # it has been read from disk, and goes on in the same row
            elif track.lane and track.lane is not lanes.get(job):
                track.move(Stay("preempted", now_ms))

    def _record_new_lanes(self, worker: int, lanes: list[Lane], now_ms: float) -> None:
        """Record the start of a "lane" `Stay` for each of a worker's jobs that has just got one.

        The scheduler's lane numbers grow without end, so each is shown under the lowest free
        number.
        """
        tracks = {lane: self._track_of(lane.job) for lane in lanes}
        taken = {track.stays[-1].lane for track in tracks.values() if track.lane}
        free = (row for row in count() if row not in taken)
        for lane, track in tracks.items():
            if not track.lane:
                track.move(Stay("lane", now_ms, worker=worker, lane=next(free)), lane)

    def _track_of(self, job: Job) -> _Track:
        """Return a job's `_Track`, making one with a new id if the job has none."""
        if job not in self._tracks:
            self._tracks[job] = _Track(next(self._ids))
        return self._tracks[job]

    def _publish_soon(self) -> None:
        """Set the timer for the next update, unless it is already set."""
        if not self._publish_timer:
            self._publish_timer = asyncio.get_running_loop().call_later(
                _UPDATE_EVERY_S, self._publish
            )

    def _cancel_publish(self) -> None:
        """Cancel the timer for the next update."""
        if self._publish_timer:
            self._publish_timer.cancel()
        self._publish_timer = None

    def _publish(self) -> None:
        """Queue for each watcher an update of all that has happened since the last one."""
        self._cancel_publish()
        self._update_tracks()
        update = Update(
            self._to_ms(time.monotonic()),
            [WorkerLanes(*named, each.max_lanes) for each, named in self._workers.items()],
            sum(len(scheduler.waiting) for scheduler in self._workers),
            [*self._ended, *(track.take_update(job) for job, track in self._tracks.items())],
        )
        self._ended = []
        for watcher in self._watchers:
            watcher.backlog.append(update)
            watcher.news.set()
