"""Taking turns on the cores, on a fake clock."""

from dataclasses import dataclass

from laneway_daemon.scheduler.ranking import AGING_S
from laneway_daemon.workers.time_sharing import PEER_PATIENCE_S, Grant, TimeSharing


@dataclass(eq=False)
class Worker:
    urgency: int | None
    ticking: bool = False
    yields: int = 0
    calls: int = 0

    def ask_yield(self):
        self.yields += 1

    def plan_soon(self):
        self.calls += 1


def sharing(*workers):
    cores = TimeSharing()
    for worker in workers:
        cores.join(worker)
    return cores


def test_a_chat_starts_at_once_and_the_rest_get_a_step_as_they_age():
    cores = sharing(agent := Worker(2, ticking=True), chat := Worker(0), idle := Worker(None))
    assert (cores.ask(chat, 0), agent.yields, idle.yields) == (Grant(), 1, 0)
    agent.ticking, chat.ticking = False, True
    assert (cores.ask(agent, 1), chat.yields) == (Grant(AGING_S), 0)
    assert cores.ask(agent, 1 + AGING_S) == Grant(one_step=True)
    assert cores.ask(agent, 20) == Grant(AGING_S)
    chat.urgency = None
    cores.changed()
    assert (agent.calls, chat.calls, cores.ask(agent, 21)) == (1, 0, Grant())


def test_equals_share_the_time_however_long_their_steps():
    step_s = {Worker(1): 0.5, Worker(1): 0.01}
    cores, used_s, now_s = sharing(*step_s), dict.fromkeys(step_s, 0.0), 0.0
    cores.charge(next(iter(step_s)), 1000)  # while it was alone, which is not held against it
    while now_s < 100:
        worker = next(worker for worker in step_s if not cores.ask(worker, now_s).wait_s)
        cores.charge(worker, step_s[worker])
        used_s[worker] += step_s[worker]
        now_s += step_s[worker]
    assert all(49 <= seconds <= 51.5 for seconds in used_s.values())


def test_a_hung_equal_does_not_keep_the_cores():
    cores = sharing(Worker(1, ticking=True), other := Worker(1))
    assert cores.ask(other, 0) == Grant(PEER_PATIENCE_S)
    assert not cores.ask(other, PEER_PATIENCE_S).wait_s
