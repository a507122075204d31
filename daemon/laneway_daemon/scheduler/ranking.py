"""Jobs are ranked by priority, then fairly among clients, and then short before long."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from enum import IntEnum

from laneway_daemon.scheduler.job import Job

AGING_S = 10.0
AGED_TURN_TOKENS = 64
_HANDICAP_S_PER_TOKEN = 0.005  # a prompt 1,000 tokens longer counts as arriving 5 s later


class Rank(IntEnum):
    """A rank is the level at which a job is scheduled, and a lower value goes first.

    Three ranks are the request priorities. `Ranking` gives `AGED` to one job that has waited too
    long, and `STARVED`, which passes even interactive work, if that brought it no step.
    """

    STARVED = 0
    INTERACTIVE = 1
    AGED = 2
    NORMAL = 3
    BACKGROUND = 4


_RANKS = {"interactive": Rank.INTERACTIVE, "normal": Rank.NORMAL, "background": Rank.BACKGROUND}


class Ranking:
    """This is a `Scheduler`'s policy for which jobs get a lane first, and which lose one first.

    So that none starves, a job that has had no step for `AGING_S` is promoted for
    `AGED_TURN_TOKENS` tokens. Only one is promoted at a time, or a long queue of batch work would
    end up level with chat.
    """

    def __init__(self) -> None:
        self._aged: Job | None = None
        self._aged_rank = Rank.AGED
        self._turn_ends_at = 0  # in the aged job's computed tokens
        self._next_turn_s = 0.0

    def age(self, jobs: list[Job], now_s: float) -> None:
        """Promote the non-interactive job that has gone longest without a step, if one is due.

        A job is due after `AGING_S`, and only one is promoted at a time. Its promotion ends here
        once it has computed `AGED_TURN_TOKENS` more tokens, is blocked or has gone.
        """
        aged = self._aged
        if aged and (aged not in jobs or aged.blocked or aged.furthest >= self._turn_ends_at):
            self._aged, self._next_turn_s = None, now_s + AGING_S
        eligible = [job for job in jobs if job.priority != "interactive" and not job.blocked]
        overdue = [job for job in eligible if now_s - job.progress_s > AGING_S]
        turn_is_due = now_s >= self._next_turn_s
        if overdue and turn_is_due and not self._aged:
            self._aged = min(overdue, key=lambda job: job.progress_s)
            self._turn_ends_at = self._aged.furthest + AGED_TURN_TOKENS
            self._next_turn_s, turn_is_due = now_s + AGING_S, False
        # If its promotion has brought it no step, interactive work is using the whole worker.
        # It then passes that work for one tick.
        self._aged_rank = Rank.STARVED if turn_is_due and self._aged in overdue else Rank.AGED

    def rank(self, job: Job) -> Rank:
        """Return a job's rank, which is its priority's unless aging has promoted it."""
        return self._aged_rank if job is self._aged else _RANKS[job.priority]

    def order(self, jobs: Iterable[Job], lanes_held: Counter[Hashable]) -> Iterator[Job]:
        """Yield jobs by rank, then by the fewest lanes that their client holds, then by arrival.

        A long prompt counts as arriving later. `lanes_held` is read again after each job is
        yielded, so the caller can count the lanes that it hands out.
        """
        queues: defaultdict[tuple[Rank, Hashable], list[Job]] = defaultdict(list)
        for job in sorted(jobs, key=_handicapped_arrival_s)[::-1]:
            queues[self.rank(job), job.client].append(job)

        def heap_entry(
            rank: Rank, queue: list[Job], tiebreak: int
        ) -> tuple[Rank, int, float, int, list[Job]]:
            """Return a heap entry for one client's jobs of one rank, keyed by the next job."""
            return (
                rank,
                lanes_held[queue[-1].client],
                _handicapped_arrival_s(queue[-1]),
                tiebreak,
                queue,
            )

        heap = [
            heap_entry(rank, queue, -index)
            for index, ((rank, _), queue) in enumerate(queues.items())
        ]
        heapq.heapify(heap)
        while heap:
            rank, _, _, tiebreak, queue = heapq.heappop(heap)
            yield queue.pop()
            if queue:
                heapq.heappush(heap, heap_entry(rank, queue, tiebreak))

    def outranks(self, job: Job, holder: Job, lanes_held: Counter[Hashable]) -> bool:
        """Return whether `job` may take the lane of `holder`.

        It may if the holder is blocked or has a worse rank. Within a rank, the holder's client must
        have at least two lanes more, which stops two clients from trading one back and forth.
        """
        if holder.blocked or self.rank(job) != self.rank(holder):
            return holder.blocked or self.rank(job) < self.rank(holder)
        return lanes_held[holder.client] >= lanes_held[job.client] + 2

    def expendability(
        self, job: Job, lanes_held: Counter[Hashable]
    ) -> tuple[bool, Rank, int, float]:
        """Return a sort key by which the greatest job is the first to give up its lane."""
        return job.blocked, self.rank(job), lanes_held[job.client], job.arrived_s


def _handicapped_arrival_s(job: Job) -> float:
    """Return a job's time of arrival, made later for each token that it has yet to prefill.

    This is a handicap and not a strict order, so short prompts pass a long one only for a while.
    """
    return job.arrived_s + _HANDICAP_S_PER_TOKEN * max(0, job.length - 1 - job.furthest)
