"""A lane table gives each of a worker's lanes a sequence, and evicts cached ones for room."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from laneway_abi.processes.plans import Close, EngineInfo, ReleaseMemory, SequenceEdit
from laneway_daemon.scheduler.checkpoints import Checkpoint, next_reply_checkpoint, plan_checkpoints
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.page_accounts import KVSequence, PageAccounts
from laneway_daemon.scheduler.prefix_cache import PrefixCache
from laneway_daemon.scheduler.unsaved import Unsaved

_WORTH_TAKING_OVER = 3 / 4  # of a cached sequence, on an engine whose forks copy


@dataclass(eq=False, slots=True)
class Lane:
    """This record pairs a job that holds a lane with the sequence that has its KV.

    `LaneTable.assign` makes it. A job that is preempted gets a new one when it runs again.
    """

    job: Job
    sequence: KVSequence
    stepped: bool = False  # whether it has had a step in this lane
    checkpoints: list[Checkpoint] = field(default_factory=list)  # its next ones, in order
    reply_checkpoint: KVSequence | None = None  # its latest, which the next one replaces
    reading_to: int = 0  # if not 0, it takes no steps, and reads from disk up to this length

    @property
    def number(self) -> int:
        """Return the number by which the worker knows both the lane and its sequence."""
        return self.sequence.number

    @property
    def computed(self) -> int:
        """Return the number of the job's tokens whose KV the worker holds."""
        return len(self.sequence.tokens)

    @property
    def decoding(self) -> bool:
        """Return whether the prefill is done, so that only the newest token is left to compute."""
        return self.computed >= self.job.length - 1

    @property
    def work(self) -> Literal["prefill", "decode"]:
        """Return what the lane's next step is called. A prompt's last token alone is prefill."""
        return "decode" if self.decoding and self.job.generated else "prefill"


class LaneTable:
    """This is a `Scheduler`'s record of one worker's lanes, KV pages and prefix cache.

    It gives each new lane a sequence, evicts cached sequences for room, and collects the edits that
    the next plan must carry. A worker that replaces another gets a new table.
    """

    def __init__(self, info: EngineInfo) -> None:
        self.pages, self.prefix_cache = PageAccounts(info), PrefixCache(info)
        self.lanes: dict[Job, Lane] = {}
        self.lanes_held: Counter[Hashable] = Counter()  # by client
        self.unsaved: dict[KVSequence, Unsaved] = {}  # the disk cache removes what it has saved
        self.now_s = 0.0  # of the latest plan
        self._info = info
        self._preempted: dict[Job, list[KVSequence]] = {}  # what each left, while it waits to go on
        self._unopened: list[Lane] = []
        self._closed: list[Close] = []

    def cached_prefix(self, job: Job) -> tuple[KVSequence | None, int]:
        """Return the sequence with a job's longest reusable prefix, and that prefix's length.

        Return `(None, 0)` if the prefix cache has nothing for the job.
        """
        return self.prefix_cache.longest_prefix(job.reusable, job.cache_domain)

    def assign(self, job: Job, source: KVSequence | None, shared: int) -> Lane:
        """Give a job a new lane that reuses the first `shared` tokens of `source`, and return it.

        Cached sequences may be evicted for it. It reuses fewer tokens if there is no room to copy
        them.
        """
        lane = self._new_lane(job, source, shared)
        parting = lane.computed
        if self._info.state:
            parting = self.prefix_cache.parting(job.reusable, job.cache_domain)
            lane.checkpoints = plan_checkpoints(job, lane.computed, parting)
        if job.lane_given_s is None:
            job.repeated_tokens = parting
        if self._info.can_cut:
            self._note_unsaved(job, lane.sequence, self._info.context)
        elif source and self.prefix_cache.is_idle(source) and lane.computed:
            self._note_unsaved(job, source, lane.computed)
        self._unopened.append(lane)
        return lane

    def assign_to_read(self, job: Job, source: KVSequence | None, shared: int, length: int) -> Lane:
        """Give a job a lane in which its first `length` tokens are read from disk, and return it.

        The first `shared` come from `source`, and must be whole pages. The worker never opens this
        lane. Once it is released, the job finds what was read in the prefix cache.
        """
        lane = self._new_lane(job, source, shared)
        lane.reading_to = length
        self.make_room(self.pages.held(length) - self.pages.held(lane.computed))
        self.pages.reserve(lane.sequence, length)
        return lane

    def record_computed(self, lane: Lane, computed: int) -> None:
        """Record that the worker now holds the KV of the lane's first `computed` tokens."""
        self.pages.grow(lane.sequence, lane.job.tokens[:computed])
        self.prefix_cache.update(lane.sequence)

    def expect_fork(self, lane: Lane, length: int) -> None:
        """Make sure that a lane's first `length` tokens can still be forked once it has more."""
        if self._info.state:
            others = (other for other in lane.checkpoints if other.length != length)
            lane.checkpoints = sorted([*others, Checkpoint(length)])

    def leave_checkpoint(self, lane: Lane) -> None:
        """Put a fork of a lane's sequence in the prefix cache, if the lane is at a checkpoint.

        It is left out if there is no room for it.
        """
        if lane.reading_to or not lane.checkpoints or lane.computed < lane.checkpoints[0].length:
            return
        job, cache = lane.job, self.prefix_cache
        chance = lane.checkpoints.pop(0).chance
        if in_reply := not lane.checkpoints:
            lane.checkpoints.append(next_reply_checkpoint(job, lane.computed))
            if lane.reply_checkpoint and cache.is_idle(lane.reply_checkpoint):
                self._drop(lane.reply_checkpoint)
        if self._make_room_for_checkpoint(lane, chance):
            checkpoint = self.pages.create(lane.sequence.tokens, lane.sequence)
            checkpoint.used_s = self.now_s
            for twin in cache.add_checkpoint(checkpoint, lane.sequence, job, chance):
                self._drop(twin)
            self._note_unsaved(job, checkpoint, lane.computed, is_likely=chance == 1)
            lane.reply_checkpoint = checkpoint if in_reply else None

    def release(self, job: Job, *, preempted: bool = False) -> None:
        """Take a job's lane away, and leave what it computed in the prefix cache.

        With `preempted`, that sequence and some checkpoints are evicted last while the job waits. A
        pooled input that is not preempted leaves nothing, since no later request will extend it.
        """
        lane = self.lanes.pop(job)
        self.lanes_held -= Counter([job.client])
        lane.sequence.used_s = self.now_s
        if lane.reading_to:
            if lane.computed:
                self.pages.cut(lane.sequence, lane.computed)
        elif lane in self._unopened:
            self._unopened.remove(lane)
        else:
            self._closed.append(Close(lane.number))
        if self._info.state:
            self._note_unsaved(job, lane.sequence, lane.computed)
        if preempted:
            # Keeping every checkpoint would crowd out the newest, so they thin out with their age.
            bases = enumerate(self.prefix_cache.with_bases(lane.sequence))
            self._preempted[job] = [base for age, base in bases if age.bit_count() <= 1]
        for sequence in self.prefix_cache.release(lane.sequence, job.priority):
            self._drop(sequence)
        if not lane.computed or (job.settings.marks and not preempted):
            self._drop(lane.sequence)

    def stop_awaiting(self, job: Job) -> None:
        """Stop keeping a preempted job's sequence for last in the order of eviction."""
        self._preempted.pop(job, None)

    def make_room(self, pages: int, spare: KVSequence | None = None) -> bool:
        """Evict cached sequences until `pages` pages are free, and return whether they are.

        `spare` is never evicted. Where forks share pages, a sequence that can be cut loses only as
        much of its end as is needed.
        """
        victims = self._eviction_order(spare, per_page=True)
        can_trim = self._info.forks_share and self._info.can_cut
        while self.pages.free < pages and (victim := next(victims, None)):
            if can_trim and (length := self.pages.length_to_keep(victim, pages)):
                self._cut(victim, length)
            else:
                self._drop(victim)
        return self.pages.free >= pages

    def shed(self, unused_since_s: float, share: float) -> None:
        """Evict cached sequences, and have the worker give their memory back to the system.

        Those go that have not been used since that time, and at least this share of the used pages.
        """
        used, spared = self.pages.used, self._awaited()
        for sequence in list(self.prefix_cache.idle):
            if sequence.used_s <= unused_since_s and sequence not in spared:
                self._drop(sequence)
        self.make_room(self.pages.capacity - int(used * (1 - share)))
        if self.pages.used < used:
            self.pages.edits.append(ReleaseMemory())

    def pages_needed(self, lanes: Iterable[Lane], lookahead: int, also: Iterable[int] = ()) -> int:
        """Count the pages that `lanes` will hold once each has grown by `lookahead` tokens.

        The pages in `also` are counted too, and a page that is shared counts once.
        """
        held, owed = set(also), 0
        for lane in lanes:
            held.update(lane.sequence.pages)
            length = max(lane.computed, lane.job.length_after(lookahead))
            owed += self.pages.need(length) - len(lane.sequence.pages)
        return len(held) + owed

    def pages_owed(self, lane: Lane, length: int) -> int:
        """Return how many more pages a lane needs to reach `length` tokens."""
        return max(0, self.pages.need(length) - self.pages.held(lane.computed))

    def take_changes(self) -> tuple[list[Close | SequenceEdit], list[Lane]]:
        """Return and clear the edits and the new lanes that the worker has not been sent yet."""
        changes = [*self._closed, *self.pages.edits], self._unopened
        self._closed, self.pages.edits, self._unopened = [], [], []
        return changes

    def _new_lane(self, job: Job, source: KVSequence | None, shared: int) -> Lane:
        """Add a lane for a job, on a sequence with up to `shared` tokens of `source`."""
        lane = self.lanes[job] = Lane(job, self._sequence_for(job, source, shared))
        self.lanes_held[job.client] += 1
        self.stop_awaiting(job)
        return lane

    def _note_unsaved(
        self, job: Job, sequence: KVSequence, length: int, *, is_likely: bool = True
    ) -> None:
        """Offer the disk cache a sequence's first `length` tokens. A state is no use in part."""
        unsaved = Unsaved.of(job, length, is_likely=is_likely)
        if unsaved and (self._info.can_cut or unsaved.length == length):
            self.unsaved[sequence] = unsaved

    def _sequence_for(self, job: Job, source: KVSequence | None, shared: int) -> KVSequence:
        """Return the sequence for a job's new lane, with up to `shared` tokens of `source`.

        It is a fork of `source`, or empty if there is none. An idle `source` is itself cut and
        taken over if its fork would be mostly a copy, or would not fit and cannot be made shorter.
        """
        cache, pages, info = self.prefix_cache, self.pages, self._info
        may_take_over = source and cache.is_idle(source) and not (info.forks_share and info.can_cut)
        if (
            source
            and may_take_over
            and (
                (not info.forks_share and shared >= _WORTH_TAKING_OVER * len(source.tokens))
                or not self._make_room_for_fork(source, shared)
            )
        ):
            cache.claim(source)
            self.unsaved.pop(source, None)
            self._cut(source, shared)
            return source
        if not self._make_room_for_fork(source, shared):
            shared = len(pages.shared_by_fork(source, shared)) * pages.page_tokens * info.can_cut
        if len(cache) >= info.max_sequences:
            self._drop(next(self._eviction_order(source, per_page=False)))
        sequence = pages.create(job.tokens[:shared], source)
        cache.add(sequence, job.cache_domain)
        if source and shared and info.state:
            cache.record_fork(source, sequence)
            source.used_s = self.now_s
        return sequence

    def _make_room_for_fork(self, source: KVSequence | None, length: int) -> bool:
        """Evict for what a fork of `length` tokens would not share, and return whether it fits."""
        return self.make_room(self.pages.fork_cost(source, length), spare=source)

    def _make_room_for_checkpoint(self, lane: Lane, chance: float) -> bool:
        """Evict only what is worth less than a lane's checkpoint, and return whether that fits."""
        cache, pages, of = self.prefix_cache, self.pages, lane.sequence
        needed = pages.fork_cost(of, lane.computed)
        awaited, per_page = self._awaited(), pages.free < needed
        victims = cache.eviction_order(awaited, per_page=per_page)
        while pages.free < needed or len(cache) >= self._info.max_sequences:
            if (victim := next(victims, None)) is None or victim in awaited:
                return False
            if not cache.worth_less_than_checkpoint(
                victim, of, lane.job, chance, per_page=per_page
            ):
                return False
            self._drop(victim)
        return True

    def _awaited(self) -> set[KVSequence]:
        """Return what preempted jobs have left, but not blocked ones, which may wait for ever."""
        return {each for job, left in self._preempted.items() if not job.blocked for each in left}

    def _eviction_order(self, spare: KVSequence | None, *, per_page: bool) -> Iterator[KVSequence]:
        """Yield the cached sequences but `spare`, in the order in which they should be evicted.

        What a preempted job has left goes from its end, so that it can resume at a checkpoint.
        """
        cache, awaited = self.prefix_cache, self._awaited()
        for cheapest in cache.eviction_order(awaited, per_page=per_page):
            lists = self._preempted.values() if cheapest in awaited else ()
            left = next((left for left in lists if cheapest in left), [cheapest])
            for sequence in left[: left.index(cheapest) + 1]:
                if sequence is not spare and cache.is_idle(sequence):
                    yield sequence

    def _cut(self, sequence: KVSequence, length: int) -> None:
        """Shorten a sequence, in both the page accounts and the prefix cache."""
        self.pages.cut(sequence, length)
        self.prefix_cache.update(sequence)

    def _drop(self, sequence: KVSequence) -> None:
        """End an idle sequence, in both the page accounts and the prefix cache."""
        self.prefix_cache.remove(sequence)
        self.unsaved.pop(sequence, None)
        self.pages.drop(sequence)
