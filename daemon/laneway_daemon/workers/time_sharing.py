"""Workers of different models that have the same cores take turns to compute.

Two workers that compute at once are both slow, since each one's threads wait for one another.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from laneway_daemon.scheduler.ranking import AGING_S

PEER_PATIENCE_S = 2.0  # an equal that holds the cores for longer is probably hung
_MOST_CREDIT_S = 1.0  # how much time a worker can be owed by its equals


class TimeShareMember(Protocol):
    """`TimeSharing` needs this interface of each worker whose ticks it lets run or holds back.

    `Supervisor` implements it.
    """

    @property
    def top_priority(self) -> int | None:
        """Return the most urgent priority among the worker's runnable jobs, or None without any.

        Priority 0 is interactive, and a higher number is less urgent.
        """

    @property
    def ticking(self) -> bool:
        """Return whether the worker is in the middle of a tick."""

    def ask_yield(self) -> None:
        """Ask the worker to end its tick at the next step boundary."""

    def plan_soon(self) -> None:
        """Have the worker try again to start a tick."""


class TickPermit(NamedTuple):
    """This is the answer of `TimeSharing.request_tick` to a worker that wants to compute.

    With a `wait_s` of 0 it may start a tick now, of only one step if `one_step` is set. Otherwise
    it must ask again after that many seconds, or when it is woken.
    """

    wait_s: float = 0.0  # if not 0, ask again after this long, or when woken
    one_step: bool = False


@dataclass
class _TimeAccount:
    """`TimeSharing` keeps here a worker's seconds of computing, and when it began to wait."""

    used_s: float = 0.0
    waiting_since_s: float | None = None


class TimeSharing:
    """This decides which of the workers of different models may compute next on shared cores.

    There is one for each `CpuShare`, and a `Supervisor` asks it before every tick. The worker with
    the highest-priority job starts at once, equals alternate by the time that they have used, and
    an outranked worker gets one step every `AGING_S`.
    """

    def __init__(self) -> None:
        self._accounts: dict[TimeShareMember, _TimeAccount] = {}

    def is_busy(self) -> bool:
        """Return whether any worker is computing on the cores."""
        return any(worker.ticking for worker in self._accounts)

    def join(self, worker: TimeShareMember) -> None:
        """Add a worker to those that share the cores."""
        self._accounts[worker] = _TimeAccount()

    def leave(self, worker: TimeShareMember) -> None:
        """Remove a worker, and let those that were waiting try again."""
        self._accounts.pop(worker, None)
        self.wake_waiters()

    def charge(self, worker: TimeShareMember, seconds: float) -> None:
        """Add to the time that a worker has spent computing."""
        self._accounts[worker].used_s += seconds

    def wake_waiters(self) -> None:
        """Have every waiting worker ask again, since a tick ended or some work came or went."""
        for worker, account in self._accounts.items():
            if account.waiting_since_s is not None:
                worker.plan_soon()

    def request_tick(self, asker: TimeShareMember, now_s: float) -> TickPermit:
        """Decide whether a worker may start a tick now, or how long it must wait.

        Any other worker that is computing at the same or a lower priority is asked to yield.
        """
        account = self._accounts[asker]
        since_s, account.waiting_since_s = account.waiting_since_s, None
        rivals = {
            w: p for w in self._accounts if w is not asker and (p := w.top_priority) is not None
        }
        if not rivals or (ours := asker.top_priority) is None:
            return TickPermit()
        for rival, theirs in rivals.items():
            if theirs >= ours and rival.ticking:
                rival.ask_yield()
        peers = {w: self._accounts[w].used_s for w, theirs in rivals.items() if theirs == ours}
        account.used_s = max(account.used_s, max(peers.values(), default=0) - _MOST_CREDIT_S)

        outranked = min(rivals.values()) < ours
        behind = any(peer.ticking or used_s < account.used_s for peer, used_s in peers.items())
        since_s = now_s if since_s is None else since_s
        wait_s = since_s - now_s + (AGING_S if outranked else PEER_PATIENCE_S if behind else 0)
        if wait_s <= 0:
            return TickPermit(one_step=outranked or bool(peers))
        account.waiting_since_s = since_s
        return TickPermit(wait_s)
