"""A lane table gives each of a worker's lanes a sequence, and evicts cached ones for room."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from laneway_abi.processes.plans import Close, Cut, Drop, EngineInfo, Fork
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.page_accounts import KVSequence, PageAccounts
from laneway_daemon.scheduler.prefix_cache import PrefixCache

_WORTH_TAKING_OVER = 3 / 4  # of a cached sequence, on an engine whose forks copy


@dataclass(eq=False, slots=True)
class Lane:
    """This record pairs a job that holds a lane with the sequence that has its KV.

    `LaneTable.assign` makes it. A job that is preempted gets a new one when it runs again.
    """

    job: Job
    sequence: KVSequence
    stepped: bool = False  # whether it has had a step in this lane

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


class LaneTable:
    """This is a `Scheduler`'s record of one worker's lanes, KV pages and prefix cache.

    It gives each new lane a sequence, evicts cached sequences for room, and collects the edits that
    the next plan must carry. A worker that replaces another gets a new table.
    """

    def __init__(self, info: EngineInfo) -> None:
        self.pages, self.prefix_cache = PageAccounts(info), PrefixCache(info)
        self.lanes: dict[Job, Lane] = {}
        self.lanes_held: Counter[Hashable] = Counter()  # by client
        self._info = info
        self._preempted: dict[Job, KVSequence] = {}  # what each left, while it waits to go on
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
        lane = self.lanes[job] = Lane(job, self._sequence_for(job, source, shared))
        self.lanes_held[job.client] += 1
        self._unopened.append(lane)
        self.stop_awaiting(job)
        return lane

    def record_computed(self, lane: Lane, computed: int) -> None:
        """Record that the worker now holds the KV of the lane's first `computed` tokens."""
        self.pages.grow(lane.sequence, lane.job.tokens[:computed])
        self.prefix_cache.update(lane.sequence)

    def release(self, job: Job, *, preempted: bool = False) -> None:
        """Take a job's lane away, and leave what it computed in the prefix cache.

        With `preempted`, that sequence is among the last to be evicted while the job waits.
        """
        lane = self.lanes.pop(job)
        self.lanes_held -= Counter([job.client])
        if lane in self._unopened:
            self._unopened.remove(lane)
        else:
            self._closed.append(Close(lane.number))
        if preempted:
            self._preempted[job] = lane.sequence
        for sequence in self.prefix_cache.release(lane.sequence, job.priority):
            self._drop(sequence)
        if not lane.computed:
            self._drop(lane.sequence)

    def stop_awaiting(self, job: Job) -> None:
        """Stop keeping a preempted job's sequence for last in the order of eviction."""
        self._preempted.pop(job, None)

    def make_room(self, pages: int, spare: KVSequence | None = None) -> bool:
        """Evict cached sequences until `pages` pages are free, and return whether they are.

        `spare` is never evicted. Where forks share pages, a sequence loses only as much of its end
        as is needed.
        """
        victims = self._eviction_order(spare, per_page=True)
        while self.pages.free < pages and (victim := next(victims, None)):
            if self._info.forks_share and (length := self.pages.length_to_keep(victim, pages)):
                self._cut(victim, length)
            else:
                self._drop(victim)
        return self.pages.free >= pages

    def pages_needed(self, lanes: Iterable[Lane], lookahead: int, also: Iterable[int] = ()) -> int:
        """Count the pages that `lanes` will hold once each has grown by `lookahead` tokens.

        The pages in `also` are counted too, and a page that is shared counts once.
        """
        held, owed = set(also), 0
        for lane in lanes:
            held.update(lane.sequence.pages)
            owed += self.pages_owed(lane, lane.job.length_after(lookahead))
        return len(held) + owed

    def pages_owed(self, lane: Lane, length: int) -> int:
        """Return how many more pages a lane needs to reach `length` tokens."""
        return max(0, self.pages.pages_for(length) - len(lane.sequence.pages))

    def take_changes(self) -> tuple[list[Close | Fork | Cut | Drop], list[Lane]]:
        """Return and clear the edits and the new lanes that the worker has not been sent yet."""
        changes = [*self._closed, *self.pages.edits], self._unopened
        self._closed, self.pages.edits, self._unopened = [], [], []
        return changes

    def _sequence_for(self, job: Job, source: KVSequence | None, shared: int) -> KVSequence:
        """Return the sequence for a job's new lane, with up to `shared` tokens of `source`.

        It is a fork of `source`, or empty if there is none. Where forks copy, an idle `source` is
        itself cut and taken over if most of it is wanted or a copy would not fit.
        """
        cache, pages = self.prefix_cache, self.pages
        sharable = len(pages.shared_by_fork(source, shared))
        to_copy = pages.pages_for(shared) - sharable
        if (
            source
            and not self._info.forks_share
            and cache.is_idle(source)
            and (
                shared >= _WORTH_TAKING_OVER * len(source.tokens)
                or not self.make_room(to_copy, spare=source)
            )
        ):
            cache.claim(source)
            self._cut(source, shared)
            return source
        if not self.make_room(to_copy, spare=source):
            shared = sharable * pages.page_tokens
        if len(cache) >= self._info.max_sequences:
            self._drop(next(self._eviction_order(source, per_page=False)))
        sequence = pages.create(job.tokens[:shared], source)
        cache.add(sequence, job.cache_domain)
        return sequence

    def _eviction_order(self, spare: KVSequence | None, *, per_page: bool) -> Iterator[KVSequence]:
        """Yield the cached sequences but `spare`, in the order in which they should be evicted.

        A preempted job's sequence comes last, unless the job is blocked, which may last for ever.
        """
        awaited = {sequence for job, sequence in self._preempted.items() if not job.blocked}
        for sequence in self.prefix_cache.eviction_order(awaited, per_page=per_page):
            if sequence is not spare:
                yield sequence

    def _cut(self, sequence: KVSequence, length: int) -> None:
        """Shorten a sequence, in both the page accounts and the prefix cache."""
        self.pages.cut(sequence, length)
        self.prefix_cache.update(sequence)

    def _drop(self, sequence: KVSequence) -> None:
        """End an idle sequence, in both the page accounts and the prefix cache."""
        self.prefix_cache.remove(sequence)
        self.pages.drop(sequence)
