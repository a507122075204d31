"""One worker's lanes, and the pages that they hold and are owed."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from laneway_abi.processes.plans import Close, Cut, Drop, EngineInfo, Fork
from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.ledger import Ledger, Sequence


@dataclass(eq=False, slots=True)
class Lane:
    job: Job
    sequence: Sequence
    stepped: bool = False

    @property
    def number(self) -> int:
        return self.sequence.number

    @property
    def computed(self) -> int:
        return len(self.sequence.tokens)

    @property
    def decoding(self) -> bool:
        return self.computed >= self.job.length - 1


class LaneTable:
    """It lasts as long as one worker process."""

    def __init__(self, info: EngineInfo) -> None:
        self.ledger = Ledger(info)
        self.lanes: dict[Job, Lane] = {}
        self.held: Counter[Hashable] = Counter()  # lanes by client
        self._unopened: list[Lane] = []
        self._closed: list[Close] = []

    def seat(self, job: Job, source: Sequence | None, shared: int) -> Lane:
        sequence = self.ledger.seat(job.tokens, job.cache_domain, source, shared)
        lane = self.lanes[job] = Lane(job, sequence)
        self.held[job.client] += 1
        self._unopened.append(lane)
        return lane

    def unseat(self, job: Job) -> None:
        """What it computed stays in the cache, so a preempted job usually loses nothing."""
        lane = self.lanes.pop(job)
        self.held -= Counter([job.client])
        if lane in self._unopened:
            self._unopened.remove(lane)
        else:
            self._closed.append(Close(lane.number))
        self.ledger.keep(lane.sequence)

    def demand(self, lanes: Iterable[Lane], lookahead: int, also: Iterable[int] = ()) -> int:
        """The pages that these lanes, and `also` those named, need once the lanes have grown."""
        held, owed = set(also), 0
        for lane in lanes:
            held.update(lane.sequence.pages)
            owed += self.owed(lane, reach(lane.job, lookahead))
        return len(held) + owed

    def owed(self, lane: Lane, length: int) -> int:
        return max(0, self.ledger.pages_for(length) - len(lane.sequence.pages))

    def take_changes(self) -> tuple[list[Close | Fork | Cut | Drop], list[Lane]]:
        """The edits for the worker, and then the lanes for it to open."""
        changes = [*self._closed, *self.ledger.edits], self._unopened
        self._closed, self.ledger.edits, self._unopened = [], [], []
        return changes


def reach(job: Job, lookahead: int) -> int:
    """The length of its sequence, once the known tokens and up to `lookahead` more are computed."""
    return min(job.length + lookahead, job.last_length)
