"""Taking turns on the cores, on a fake clock."""

from dataclasses import dataclass

from laneway_daemon.scheduler.ranking import AGING_S
from laneway_daemon.workers.time_sharing import PEER_PATIENCE_S, TickPermit, TimeSharing


@dataclass(eq=False)
class Worker:
    top_priority: int | None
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
    assert (cores.request_tick(chat, 0), agent.yields, idle.yields) == (TickPermit(), 1, 0)
    agent.ticking, chat.ticking = False, True
    assert (cores.request_tick(agent, 1), chat.yields) == (TickPermit(AGING_S), 0)
    assert cores.request_tick(agent, 1 + AGING_S) == TickPermit(one_step=True)
    assert cores.request_tick(agent, 20) == TickPermit(AGING_S)
    chat.top_priority = None
    cores.wake_waiters()
    assert (agent.calls, chat.calls, cores.request_tick(agent, 21)) == (1, 0, TickPermit())


def test_equals_share_the_time_however_long_their_steps():
    step_s = {Worker(1): 0.5, Worker(1): 0.01}
    cores, used_s, now_s = sharing(*step_s), dict.fromkeys(step_s, 0.0), 0.0
    cores.charge(next(iter(step_s)), 1000)  # while it was alone, which is not held against it
    while now_s < 100:
        worker = next(worker for worker in step_s if not cores.request_tick(worker, now_s).wait_s)
        cores.charge(worker, step_s[worker])
        used_s[worker] += step_s[worker]
        now_s += step_s[worker]
    assert all(49 <= seconds <= 51.5 for seconds in used_s.values())


def test_a_hung_equal_does_not_keep_the_cores():
    cores = sharing(Worker(1, ticking=True), other := Worker(1))
    assert cores.request_tick(other, 0) == TickPermit(PEER_PATIENCE_S)
    assert not cores.request_tick(other, PEER_PATIENCE_S).wait_s
