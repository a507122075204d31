"""Who goes first: by priority, then fairly among clients, then short before long."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from enum import IntEnum

from laneway_daemon.scheduler.job import Job

AGING_S = 10.0
AGED_TURN_TOKENS = 64
_HANDICAP_S_PER_TOKEN = 0.005  # a prompt 1,000 tokens longer counts as arriving 5 s later


class Rank(IntEnum):
    """A lower rank takes a lane and pages from a higher one."""

    STARVED = 0
    INTERACTIVE = 1
    AGED = 2
    NORMAL = 3
    BACKGROUND = 4


_RANKS = {"interactive": Rank.INTERACTIVE, "normal": Rank.NORMAL, "background": Rank.BACKGROUND}


class Ranking:
    """Aging gives one job at a time a turn ahead of its class.

    If every waiting job rose with age, a long queue of batch work would end up level with chat.
    """

    def __init__(self) -> None:
        self._aged: Job | None = None
        self._aged_rank = Rank.AGED
        self._turn_ends_at = 0  # in the aged job's computed tokens
        self._next_turn_s = 0.0

    def age(self, jobs: list[Job], now_s: float) -> None:
        aged = self._aged
        if aged and (aged not in jobs or aged.blocked or aged.furthest >= self._turn_ends_at):
            self._aged, self._next_turn_s = None, now_s + AGING_S
        programs = [job for job in jobs if job.priority != "interactive" and not job.blocked]
        overdue = [job for job in programs if now_s - job.progress_s > AGING_S]
        turn_is_due = now_s >= self._next_turn_s
        if overdue and turn_is_due and not self._aged:
            self._aged = min(overdue, key=lambda job: job.progress_s)
            self._turn_ends_at = self._aged.furthest + AGED_TURN_TOKENS
            self._next_turn_s, turn_is_due = now_s + AGING_S, False
        # If its turn brings it nothing, chat has the whole machine. It passes chat for one tick.
        self._aged_rank = Rank.STARVED if turn_is_due and self._aged in overdue else Rank.AGED

    def rank(self, job: Job) -> Rank:
        return self._aged_rank if job is self._aged else _RANKS[job.priority]

    def order(self, jobs: Iterable[Job], lanes_held: Counter[Hashable]) -> Iterator[Job]:
        """Reads `lanes_held` anew for each job, so the caller can count what it hands out."""
        queues: defaultdict[tuple[Rank, Hashable], list[Job]] = defaultdict(list)
        for job in sorted(jobs, key=_due_s)[::-1]:
            queues[self.rank(job), job.client].append(job)

        def entry(
            rank: Rank, queue: list[Job], tiebreak: int
        ) -> tuple[Rank, int, float, int, list[Job]]:
            return rank, lanes_held[queue[-1].client], _due_s(queue[-1]), tiebreak, queue

        heap = [
            entry(rank, queue, -index) for index, ((rank, _), queue) in enumerate(queues.items())
        ]
        heapq.heapify(heap)
        while heap:
            rank, _, _, tiebreak, queue = heapq.heappop(heap)
            yield queue.pop()
            if queue:
                heapq.heappush(heap, entry(rank, queue, tiebreak))

    def outranks(self, job: Job, holder: Job, lanes_held: Counter[Hashable]) -> bool:
        """Whether `job` may have the holder's lane. A gap of two stops clients trading one."""
        if holder.blocked or self.rank(job) != self.rank(holder):
            return holder.blocked or self.rank(job) < self.rank(holder)
        return lanes_held[holder.client] >= lanes_held[job.client] + 2

    def expendability(
        self, job: Job, lanes_held: Counter[Hashable]
    ) -> tuple[bool, Rank, int, float]:
        """The greatest gives up its lane first."""
        return job.blocked, self.rank(job), lanes_held[job.client], job.arrived_s


def _due_s(job: Job) -> float:
    """A handicap and not a strict order, so short prompts pass a long one only for a while."""
    return job.arrived_s + _HANDICAP_S_PER_TOKEN * max(0, job.length - 1 - job.furthest)
