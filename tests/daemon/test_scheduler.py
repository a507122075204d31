"""The scheduler's policies, in steps and on a fake clock."""

import pytest

from laneway_abi.shared_memory.rings import new_shape
from laneway_daemon.scheduler.job import MaskRing
from laneway_daemon.scheduler.ranking import AGING_S
from tests.support.simulation import POISON, World


def steps_until(world, condition):
    before = len(world.workers[0].steps)
    world.run(until=condition)
    return world.workers[0].steps[before:]


def finish(world):
    world.run()
    world.check()


def test_chat_takes_a_lane_and_pages_at_the_next_step_and_the_rest_resume():
    world = World(lanes=4, pages=4 * 30)
    agents = [world.submit(world.words(200), 8, "background") for _ in range(4)]
    world.run(until=lambda: agents[0].furthest)
    chat = world.submit(world.words(20), 100, "interactive")
    assert steps_until(world, lambda: chat.generated) == [[chat]]
    assert world.totals.preemptions == 1
    assert all(chat in step for step in steps_until(world, lambda: chat.generated == 100))
    finish(world)


def test_background_work_advances_during_a_chat():
    world = World()
    chat = world.submit(world.words(5), 200, "interactive")
    agent = world.submit(world.words(300), 5, "background")
    finish(world)
    assert world.ended == [agent, chat]


def test_priorities_are_served_in_order():
    world = World(lanes=1)
    jobs = [world.submit(world.words(9), 9, p) for p in ("background", "normal", "interactive")]
    finish(world)
    assert world.ended == jobs[::-1]


def test_a_preempted_request_recomputes_nothing_while_the_pool_has_room():
    world = World(lanes=1)
    agent = world.submit(world.words(50), 40, "background")
    world.run(until=lambda: agent.generated == 13)
    world.submit([0, 1, 2], 5, "interactive")
    finish(world)
    assert (world.totals.preemptions, world.totals.computed_tokens) == (1, 50 + 39 + 3 + 4)


def test_a_short_prompt_passes_a_long_one_but_not_for_ever():
    world = World(lanes=1)
    long, short = world.submit(world.words(600), 1), world.submit(world.words(5), 1)
    world.now_s += 4
    late = world.submit(world.words(5), 1)
    finish(world)
    assert world.ended == [short, long, late]


def test_clients_share_the_lanes():
    world = World(lanes=4)
    greedy = [world.submit(world.words(5), 100, client="greedy") for _ in range(10)]
    world.run(until=lambda: greedy[0].generated)
    modest = [world.submit(world.words(5), 100, client="modest") for _ in range(3)]
    world.run(until=lambda: modest[0].generated > 5)
    assert world.schedulers[0].lane_table.lanes_held == {"greedy": 2, "modest": 2}
    finish(world)


def flood(world, priority, until):
    def top_up():
        while sum(job.priority == priority for job in world.live) < 3:
            world.submit(world.words(5), 20, priority)
        return until()

    world.run(until=top_up)


def test_waiting_work_ages_past_a_flood_of_higher_priority():
    for priority, turns in (("normal", 1), ("interactive", 2)):
        world = World(lanes=1, token_s=0.05)
        agent = world.submit(world.words(30), 10, "background")
        flood(world, priority, until=lambda agent=agent: agent.furthest)
        assert turns * AGING_S < world.now_s < turns * AGING_S + 5
        flood(world, priority, until=lambda agent=agent: agent.generated == 10)


def test_a_long_queue_of_aged_work_does_not_hold_up_a_chat():
    world = World(lanes=1, token_s=0.05)
    for _ in range(30):
        world.submit(world.words(20), 100, "background")
    for moment_s in range(15, 100, 7):
        world.run(until=lambda moment_s=moment_s: world.now_s > moment_s)
        chat = world.submit(world.words(2), 1, "interactive")
        assert all(step == [chat] for step in steps_until(world, lambda chat=chat: chat.generated))


def test_a_prefill_that_chat_has_starved_does_not_hold_up_the_next_chat():
    world = World(pages=2000, token_s=0.01)
    world.submit([1, *world.words(4000)], 1, "background")
    long_chat = world.submit([2, *world.words(3000)], 1, "interactive")
    world.run(until=lambda: long_chat.generated)
    chat, arrived_s = world.submit([3, 4], 1, "interactive"), world.now_s
    world.run(until=lambda: chat.generated)
    assert 2 * AGING_S < arrived_s < world.now_s < arrived_s + 0.1


def test_requests_that_arrive_together_compute_their_prefix_once():
    world = World(lanes=8)
    opening = world.words(203)
    jobs = [world.submit([*opening, n, n], 3) for n in range(32)]
    finish(world)
    assert world.totals.computed_tokens == 203 + 32 * (2 + 2)
    assert [job.cached_tokens for job in jobs] == [0] + [203] * 31


@pytest.mark.parametrize("length", range(66, 75))
def test_forks_compute_nothing_twice_however_little_of_the_prefill_is_left(length):
    world, masks = World(), MaskRing(new_shape(3, 1), -1)
    prompt = world.words(length)
    first = world.submit(prompt, 1, masks=masks)
    world.run(until=lambda: first.furthest)
    assert first.furthest == 64
    for token in (1, 2):
        world.submit([*prompt, token], 1, masks=masks)
    finish(world)
    assert world.totals.computed_tokens == length + 2


def test_a_chat_does_not_wait_for_a_background_request_with_its_prefix():
    world = World()
    opening = world.words(300)
    agent = world.submit(opening, 1, "background")
    world.run(until=lambda: agent.furthest)
    chat = world.submit([*opening, 1], 1, "interactive")
    assert all(step == [chat] for step in steps_until(world, lambda: chat.generated))
    assert chat.cached_tokens == 64


def test_a_paused_lane_keeps_its_place_until_another_waits():
    world = World(lanes=1)
    slow = world.submit(world.words(5), 30, "interactive")
    world.run(until=lambda: slow.generated == 3)
    slow.paused = True
    world.wake(slow)
    for _ in range(5):
        world.workers[0].advance()
    assert (slow.generated, world.totals.preemptions) == (3, 0)
    other = world.submit(world.words(5), 30, "background")
    world.run(until=lambda: other in world.ended)
    slow.paused = False
    finish(world)


def test_requests_that_need_eight_times_the_pool_all_finish():
    world = World(lanes=16, pages=100)
    for _ in range(64):
        world.submit(world.words(20), 80)
    finish(world)
    assert world.totals.preemptions > 0
    assert world.totals.computed_tokens < 1.3 * 64 * 100


def test_a_request_that_kills_workers_fails_alone():
    world = World(lanes=8)
    for _ in range(6):
        world.submit(world.words(40), 60)
    poison = world.submit([*world.words(150), POISON], 5)
    finish(world)
    assert [r.job for r in world.requests.values() if r.ends == ["failed"]] == [poison]
    assert poison.solo_deaths == 3


def test_kills_during_a_long_recomputation_fail_nothing():
    world = World(chunk=16)
    job = world.submit(world.words(400), 5)
    world.run(until=lambda: job.generated == 2)
    for _ in range(10):
        world.workers[0].kill()
        steps = len(world.workers[0].steps)
        world.run(until=lambda steps=steps: len(world.workers[0].steps) == steps + 3)
    finish(world)


def test_a_request_whose_recomputation_always_kills_fails_in_the_end():
    world = World(chunk=16)
    job = world.submit(world.words(400), 5)
    world.run(until=lambda: job.generated)
    for _ in range(15):
        steps = len(world.workers[0].steps)
        world.run(
            until=lambda steps=steps: not world.live or len(world.workers[0].steps) == steps + 3
        )
        world.workers[0].kill()
    assert world.requests[job].ends == ["failed"]


def test_a_chat_leaves_a_dead_worker_even_for_a_full_one():
    world = World(workers=2, lanes=1)
    chat = world.submit(world.words(5), 50, "interactive")
    world.submit(world.words(5), 500, "background")
    world.run(until=lambda: chat.generated)
    world.workers[0].kill()
    world.workers[1].wake()
    for _ in range(200):
        world.workers[1].advance()
    assert world.ended == [chat]


def test_a_request_goes_to_the_worker_with_its_prefix_and_others_spread_out():
    world = World(workers=2)
    prompts = [[first, *world.words(200)] for first in (1, 2)]
    first = [world.submit(prompt, 1) for prompt in prompts]
    assert len({world.requests[job].scheduler for job in first}) == 2
    world.run()
    assert [world.cached_tokens(prompt) for prompt in prompts * 2] == [200] * 4


def test_an_idle_worker_takes_from_a_full_one():
    world = World(workers=2, lanes=1)
    opening = world.words(400)
    for n in range(4):
        world.submit([*opening, n], 50)
    assert [len(scheduler.jobs) for scheduler in world.schedulers] == [4, 0]
    finish(world)
    assert all(worker.steps for worker in world.workers)
