"""A worker's scheduler admits and preempts jobs, plans ticks, and records what was really done."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from laneway_abi.processes.plans import Close, EngineInfo, LaneStep, Run, SequenceEdit
from laneway_abi.protocol.records import Totals
from laneway_daemon.scheduler.crash_isolation import (
    is_suspect,
    record_death,
    record_progress,
    safe_length,
)
from laneway_daemon.scheduler.job import Job, common_prefix
from laneway_daemon.scheduler.lane_table import Lane, LaneTable
from laneway_daemon.scheduler.page_accounts import KVSequence
from laneway_daemon.scheduler.ranking import Rank, Ranking

LOOKAHEAD_TOKENS = 64  # how far a lane may decode on one plan
# The most tokens that one plan brings through the token-in ring, unless a single lane has more.
OPEN_LIMIT_TOKENS = 2**17
_HEADROOM_TOKENS = 32  # room to grow that a newcomer must leave, or it would be preempted at once
_MOST_UNFINISHED_READS = 3  # a job then computes its prompt, in case its reads kill the worker

# Given a job and its tokens in the prefix cache, this gives the length to read from disk, or 0.
WorthReading = Callable[[Job, int], int]


@dataclass(frozen=True, slots=True)
class PlanOutline:
    """This is a tick's work as `Scheduler.plan` decides it, before it becomes a `Plan` message.

    It holds the edits to lanes and sequences, the lanes to open, how far each lane may run, and
    whether to stop after one step. `WorkerRings.plan` makes the message from it.
    """

    edits: list[Close | SequenceEdit]
    opened: list[Lane]
    runs: list[Run]
    one_step: bool
    reads: list[Lane]  # the new lanes that are to be filled from disk


class Scheduler:
    """A scheduler queues one worker's jobs, and decides which get lanes and how far each runs.

    It does no I/O: the worker's `Supervisor` asks it for plans and tells it of each step. Jobs may
    be added and removed at any time, but lanes are given and released only in `plan`, between
    ticks.
    """

    def __init__(self, totals: Totals) -> None:
        self.max_lanes = 0  # until a worker has loaded
        self.waiting: dict[Job, None] = {}
        self.lane_table: LaneTable | None = None  # None while there is no worker
        self._totals = totals
        self._ranking = Ranking()
        self._leaving: list[Job] = []  # removed, but in their lanes until the next plan
        self._running: dict[int, Lane] = {}
        # Each of these jobs waits until that lane has computed that many tokens of a shared prefix.
        self._following: dict[Job, tuple[Lane, int]] = {}
        self._suspect_ran_last = False
        self.worth_reading: WorthReading | None = None  # if the worker has the disk cache
        self._read: list[Lane] = []  # whose reads have ended since the last plan
        self._shedding: tuple[float, float] | None = None

    @property
    def lanes(self) -> list[Lane]:
        """Return the lanes in use, leaving out those whose jobs have been removed."""
        assigned = self.lane_table.lanes.values() if self.lane_table else ()
        return [lane for lane in assigned if lane.job not in self._leaving]

    @property
    def jobs(self) -> list[Job]:
        """Return all the jobs: those in lanes, and then those that wait."""
        return [*(lane.job for lane in self.lanes), *self.waiting]

    @property
    def runnable_jobs(self) -> list[Job]:
        """Return the jobs that wait neither for their clients nor for the disk."""
        reading = {lane.job for lane in self.lanes if lane.reading_to and lane not in self._read}
        reading |= {job for job, (leader, _) in self._following.items() if leader.job in reading}
        return [job for job in self.jobs if not job.blocked and job not in reading]

    def add(self, job: Job) -> None:
        """Put a job in the queue for a lane."""
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        """Take a job out of the queue, or mark its lane to be released by the next plan."""
        self._following.pop(job, None)
        if job in self.waiting:
            del self.waiting[job]
            if self.lane_table:
                self.lane_table.stop_awaiting(job)
        elif self.lane_table and job in self.lane_table.lanes:
            self._leaving.append(job)

    def worker_started(self, info: EngineInfo) -> None:
        """Begin with empty lanes and an empty cache, for a worker that has just loaded."""
        self.lane_table, self.max_lanes = LaneTable(info), info.lanes
        self.worth_reading, self._read = None, []

    def worker_died(self) -> list[Job]:
        """Put the dead worker's jobs back in the queue, and return those that keep killing it.

        The jobs that are returned are not queued again, and the caller must fail them.
        """
        lanes = self.lanes
        running = [lane for lane in self._running.values() if lane in lanes]
        culprits = record_death(running, alone=len(self._running) == 1)
        survivors = dict.fromkeys(lane.job for lane in lanes if lane.job not in culprits)
        self.waiting = survivors | self.waiting
        self.lane_table, self._leaving, self._running, self._following = None, [], {}, {}
        return culprits

    def running(self, lane: int) -> Lane:
        """Return the `Lane` with this number in the current tick, or raise KeyError."""
        return self._running[lane]

    def stepped(self, step: LaneStep, tokens: list[int], now_s: float) -> None:
        """Record what one step computed and generated in one lane.

        Call this also for a job that was removed during the tick, since its sequence grew all the
        same.
        """
        assert self.lane_table
        lane = self._running[step.lane]
        self._totals.computed_tokens += step.computed - lane.computed
        self._totals.generated_tokens += len(tokens)
        lane.job.append(tokens)
        if tokens:
            lane.job.draw = None
        lane.job.record_scored(len(step.prompt_scores))
        self.lane_table.record_computed(lane, step.computed)
        record_progress(lane, now_s)

    def holds_lane(self, lane: Lane) -> bool:
        """Return whether a lane is still its job's, even if the job has been removed."""
        return bool(self.lane_table and self.lane_table.lanes.get(lane.job) is lane)

    def read_ended(self, lane: Lane, length: int) -> None:
        """Record that a lane has its first `length` tokens from disk, and will get no more."""
        if self.lane_table and self.holds_lane(lane):
            job, gained = lane.job, length - lane.computed
            self._totals.disk_cached_tokens += gained
            self._totals.disk_cache_hits += bool(gained)
            job.disk_cached_tokens += gained * (job.lane_given_s is None)
            job.unfinished_reads *= not gained
            self.lane_table.record_computed(lane, length)
            self._read.append(lane)

    def shed(self, unused_since_s: float, share: float) -> None:
        """Have the next plan shrink the prefix cache, as `LaneTable.shed` describes."""
        self._shedding = unused_since_s, share

    def tick_ended(self, pages_used: int) -> None:
        """Record the end of a tick, and check the worker's count of used KV pages.

        Raise AssertionError if `pages_used` differs from the daemon's own count.
        """
        assert self.lane_table
        self._running = {}
        if pages_used != self.lane_table.pages.used:
            raise AssertionError(
                f"the worker uses {pages_used} pages, not {self.lane_table.pages.used}"
            )

    def plan(self, now_s: float) -> PlanOutline | None:
        """Release, preempt and admit jobs, and return the next tick's work, or None if idle."""
        lane_table = self.lane_table
        assert lane_table
        lane_table.now_s = now_s
        while self._leaving:
            lane_table.release(self._leaving.pop())
        for lane in filter(self.holds_lane, self._read):
            lane_table.release(lane.job, preempted=True)
            self.waiting[lane.job] = None
        if self._shedding:
            lane_table.shed(*self._shedding)
        self._read, self._shedding = [], None
        excused = {*self._following, *(lane.job for lane in self.lanes if lane.reading_to)}
        self._ranking.age([job for job in self.jobs if job not in excused], now_s)
        while lane_table.pages_needed(lane_table.lanes.values(), 0) > lane_table.pages.capacity:
            self._preempt(
                lane_table, self._most_expendable(list(lane_table.lanes), lane_table.lanes_held)
            )
        for lane in lane_table.lanes.values():
            lane_table.leave_checkpoint(lane)
        before = set(lane_table.lanes.values())
        more_to_open = self._admit(lane_table, now_s)
        reads = [it for it in lane_table.lanes.values() if it.reading_to and it not in before]
        lanes, one_step = self._lanes_to_run(lane_table)
        runs = self._plan_runs(lane_table, lanes)
        self._running = {lane.number: lane for lane in lanes}
        edits, opened = lane_table.take_changes()
        outline = PlanOutline(edits, opened, runs, one_step or more_to_open, reads)
        return outline if edits or runs else None

    def _admit(self, lane_table: LaneTable, now_s: float) -> bool:
        """Give lanes to waiting jobs in order of rank, preempting others where they outrank them.

        Admission stops at the first job that does not fit, so that small ones cannot starve it.
        Return True if it stopped only because one plan can carry no more tokens.
        """
        self._following = {
            job: (leader, length)
            for job, (leader, length) in self._following.items()
            if leader.computed < length and self._may_follow(job, leader)
        }
        ready = [job for job in self.waiting if not job.blocked and job not in self._following]
        opened_tokens = 0
        for job in self._ranking.order(ready, lane_table.lanes_held):
            source, shared = lane_table.cached_prefix(job)
            if not job.indivisible and self._follow_leader(lane_table, job, shared):
                continue
            source, shared, read_to = self._start_of(lane_table, job, source, shared)
            if (victims := self._jobs_to_preempt(lane_table, job, source, shared)) is None:
                break
            if opened_tokens and opened_tokens + job.length > OPEN_LIMIT_TOKENS:
                return True
            opened_tokens += job.length
            for victim in victims:
                self._preempt(lane_table, victim)
            if victims:  # a victim's sequence may have replaced the source in the cache
                cached = lane_table.cached_prefix(job)
                source, shared, read_to = self._start_of(lane_table, job, *cached)
            del self.waiting[job]
            if read_to:
                job.unfinished_reads += 1
                lane_table.assign_to_read(job, source, shared, read_to)
                continue
            lane = lane_table.assign(job, source, shared)
            if job.lane_given_s is None:
                job.lane_given_s = now_s
                job.cached_tokens = min(lane.computed, job.settings.prompt_tokens)
                self._totals.cached_tokens += job.cached_tokens
                self._totals.cache_hits += bool(job.cached_tokens)
        return False

    def _start_of(
        self, lane_table: LaneTable, job: Job, source: KVSequence | None, shared: int
    ) -> tuple[KVSequence | None, int, int]:
        """Return what a job's lane takes from the prefix cache, and how far it reads from disk.

        A read starts at a page's edge. If sequences have states, it starts from nothing.
        """
        may_read = job.unfinished_reads < _MOST_UNFINISHED_READS
        if not (may_read and self.worth_reading and (length := self.worth_reading(job, shared))):
            return source, shared, 0
        shared = 0 if lane_table.pages.state else shared - shared % lane_table.pages.page_tokens
        return source if shared else None, shared, length

    def _follow_leader(self, lane_table: LaneTable, job: Job, shared: int) -> bool:
        """Hold a job back if another lane is about to prefill a prefix that it could then reuse.

        Return whether the job now waits. The prefix must be a page longer than the `shared` tokens
        that are cached already. Between branches of one controller, any longer prefix is enough.
        """
        longest = shared
        for leader in lane_table.lanes.values():
            if not leader.decoding and self._may_follow(job, leader):
                length = min(common_prefix(leader.job.tokens, job.reusable), leader.job.last_length)
                sibling = job.masks and job.masks is leader.job.masks
                worthwhile = sibling or length >= shared + lane_table.pages.page_tokens
                if worthwhile and length > max(longest, leader.computed):
                    self._following[job], longest = (leader, length), length
        if job in self._following:
            lane_table.expect_fork(*self._following[job])
        return job in self._following

    def _may_follow(self, job: Job, leader: Lane) -> bool:
        """Return whether a job may wait for `leader` to compute a prefix that they share."""
        return (
            self.holds_lane(leader)
            and leader.job.cache_domain == job.cache_domain
            and not leader.job.blocked
            and self._ranking.rank(leader.job) <= self._ranking.rank(job)
        )

    def _jobs_to_preempt(
        self, lane_table: LaneTable, job: Job, source: KVSequence | None, shared: int
    ) -> list[Job] | None:
        """Return the jobs that must give up their lanes for `job` to fit, or None if it cannot."""
        pages = lane_table.pages
        borrowed = pages.shared_by_fork(source, shared)
        own = pages.need(job.length_after(_HEADROOM_TOKENS)) - len(borrowed)
        staying, held, victims = dict(lane_table.lanes), lane_table.lanes_held.copy(), []
        while (
            len(staying) >= self.max_lanes
            or lane_table.pages_needed(staying.values(), _HEADROOM_TOKENS, borrowed) + own
            > pages.capacity
        ):
            lower = [other for other in staying if self._ranking.outranks(job, other, held)]
            if not lower:
                return None
            victims.append(self._most_expendable(lower, held))
            del staying[victims[-1]]
            held[victims[-1].client] -= 1
        return victims

    def _most_expendable(self, jobs: list[Job], held: Counter[Hashable]) -> Job:
        """Return the one of `jobs` that should be the first to give up its lane."""
        return max(jobs, key=lambda job: self._ranking.expendability(job, held))

    def _preempt(self, lane_table: LaneTable, job: Job) -> None:
        """Take a job's lane away, and put the job back in the queue."""
        lane_table.release(job, preempted=True)
        self.waiting[job] = None
        self._totals.preemptions += 1

    def _lanes_to_run(self, lane_table: LaneTable) -> tuple[list[Lane], bool]:
        """Return the next tick's lanes in order, and whether the tick must be only one step.

        While some lanes are suspected of killing workers, every other plan is one step of one
        suspect alone.
        """
        counted: Counter[Hashable] = Counter()
        suspects: list[Lane] = []
        others: list[Lane] = []
        able = (job for job, it in lane_table.lanes.items() if not (job.blocked or it.reading_to))
        for job in self._ranking.order(able, counted):
            lane = lane_table.lanes[job]
            counted[job.client] += not lane.decoding
            (suspects if is_suspect(lane) else others).append(lane)
        self._suspect_ran_last = bool(suspects) and not (self._suspect_ran_last and others)
        return (suspects[:1] if self._suspect_ran_last else others), bool(suspects)

    def _plan_runs(self, lane_table: LaneTable, lanes: list[Lane]) -> list[Run]:
        """Return a `Run` for each lane, with the length that it may reach in the next tick.

        Cached sequences are evicted now for every page that the runs could take, so a tick never
        finds the KV pool empty.
        """
        pages = lane_table.pages
        spare = pages.capacity - lane_table.pages_needed(lane_table.lanes.values(), 0)
        runs, owed = [], 0
        for lane in lanes:
            job = lane.job
            least, until = pages.need(job.length_after(0)), job.length_after(LOOKAHEAD_TOKENS)
            while pages.need(until) > least + spare:
                until = (pages.pages_for(until) - 1) * pages.page_tokens
            spare -= pages.need(until) - least
            awaited = (length for leader, length in self._following.values() if leader is lane)
            stops = (checkpoint.length for checkpoint in lane.checkpoints)
            until = min(until, safe_length(lane, until), *awaited, *stops)
            owed += lane_table.pages_owed(lane, until)
            urgent = self._ranking.rank(job) <= Rank.INTERACTIVE
            held_rows = job.generated - job.released_rows if job.logits_slots else 0
            runs.append(Run(lane.number, until, urgent, held_rows))
        lane_table.make_room(owed)
        return runs
