"""Takes turns among the workers of different models that have the same cores.

Two workers that compute at once are both slow, since each one's threads wait for one another.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from laneway_daemon.scheduler.ranking import AGING_S

PEER_PATIENCE_S = 2.0  # an equal that holds the cores for longer is probably hung
_MOST_CREDIT_S = 1.0  # how much time a worker can be owed by its equals


class Contender(Protocol):
    @property
    def urgency(self) -> int | None:
        """The priority of its best work that can run, 0 being interactive. None if it has none."""

    @property
    def ticking(self) -> bool: ...

    def ask_yield(self) -> None: ...

    def plan_soon(self) -> None: ...


class Grant(NamedTuple):
    wait_s: float = 0.0  # if not 0, ask again after this long, or when told to
    one_step: bool = False


@dataclass
class _Account:
    used_s: float = 0.0
    waiting_since_s: float | None = None


class TimeSharing:
    """A higher priority starts at once, and equals take turns by the time that they have used.

    Work that is outranked gets one step every AGING_S.
    """

    def __init__(self) -> None:
        self._accounts: dict[Contender, _Account] = {}

    def join(self, contender: Contender) -> None:
        self._accounts[contender] = _Account()

    def leave(self, contender: Contender) -> None:
        self._accounts.pop(contender, None)
        self.changed()

    def charge(self, contender: Contender, seconds: float) -> None:
        self._accounts[contender].used_s += seconds

    def changed(self) -> None:
        """A tick ended, or someone's work came or went."""
        for contender, account in self._accounts.items():
            if account.waiting_since_s is not None:
                contender.plan_soon()

    def ask(self, asker: Contender, now_s: float) -> Grant:
        account = self._accounts[asker]
        since_s, account.waiting_since_s = account.waiting_since_s, None
        rivals = {c: u for c in self._accounts if c is not asker and (u := c.urgency) is not None}
        if not rivals or (urgency := asker.urgency) is None:
            return Grant()
        for rival, theirs in rivals.items():
            if theirs >= urgency and rival.ticking:
                rival.ask_yield()
        peers = {c: self._accounts[c].used_s for c, theirs in rivals.items() if theirs == urgency}
        account.used_s = max(account.used_s, max(peers.values(), default=0) - _MOST_CREDIT_S)

        outranked = min(rivals.values()) < urgency
        behind = any(peer.ticking or used_s < account.used_s for peer, used_s in peers.items())
        since_s = now_s if since_s is None else since_s
        wait_s = since_s - now_s + (AGING_S if outranked else PEER_PATIENCE_S if behind else 0)
        if wait_s <= 0:
            return Grant(one_step=outranked or bool(peers))
        account.waiting_since_s = since_s
        return Grant(wait_s)
