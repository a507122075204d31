"""What the prefix cache finds and what it evicts, in the simulation and in a real daemon."""

import random

import numpy as np
import pytest

from laneway_daemon.scheduler.job import common_prefix
from laneway_daemon.scheduler.page_accounts import KVSequence
from laneway_daemon.scheduler.prefix_cache import PrefixCache
from tests.support.simulation import World


def test_prefixes_are_not_shared_between_owners():
    world = World()
    prompt = world.words(100)
    assert [world.cached_tokens(prompt, domain=owner) for owner in "aba"] == [0, 0, 99]


def test_the_least_recently_used_prefix_goes_first():
    world = World(pages=21)
    a, b, c = ([first, *world.words(79)] for first in (1, 2, 3))
    assert [world.cached_tokens(prompt) for prompt in (a, b, a, c, a)] == [0, 0, 79, 0, 79]
    assert world.cached_tokens(b) <= 8


@pytest.mark.parametrize("state", ["paged", "copied", "recurrent"])
@pytest.mark.parametrize("seed", range(5))
def test_the_hashes_find_what_a_search_of_every_sequence_finds(state, seed):
    rng, info = random.Random(seed), World(page_tokens=4, state=state).workers[0].engine.info
    cache, domains = PrefixCache(info), {}
    least_share = {"paged": 0, "copied": 1 / 50, "recurrent": 1}[state]
    for number in range(150):
        opening = list(rng.choice(list(domains)).tokens) if domains else []
        ending = rng.choices([1, 2], k=rng.choice([1, 3, 60]))
        tokens = np.array(opening[: rng.choice([0, rng.randrange(99), 999])] + ending, np.uint32)
        domain = rng.choice("ab")
        shared = {s: common_prefix(s.tokens, tokens) for s in domains if domains[s] == domain}
        usable = [count for s, count in shared.items() if count >= least_share * len(s.tokens)]

        source, count = cache.longest_prefix(tokens, domain)
        assert count == max(usable, default=0) == shared.get(source, 0)

        domains[sequence := KVSequence(number, tokens, [])] = domain
        cache.add(sequence, domain)
        gone = cache.release(sequence, "normal")
        for each in gone or rng.sample(list(domains), k=len(domains) // 20):
            cache.remove(each)
            del domains[each]
        cache.audit()


def flood(world, count, opening=()):
    """Run background requests that each add two tokens of their own to `opening`."""
    for n in range(count):
        world.cached_tokens([*opening, 2 + n // 29, 2 + n % 29], "background")


@pytest.mark.parametrize("state", ["paged", "copied"])
@pytest.mark.parametrize("priority", ["interactive", "background"])
def test_tiny_requests_do_not_push_a_long_prefix_out_of_a_roomy_pool(priority, state):
    world = World(state=state)
    prompt = [1, *world.words(500)]
    world.cached_tokens(prompt, priority)
    flood(world, 640)
    assert world.cached_tokens(prompt, priority) == 500


def test_tiny_requests_do_not_push_a_chats_prefix_out_of_a_full_pool():
    world = World(pages=75, kept=256)
    prompt = [1, *world.words(500)]
    world.cached_tokens(prompt, "interactive")
    flood(world, 640)
    assert world.cached_tokens(prompt, "interactive") == 500


def test_requests_are_worth_only_what_they_add_to_a_prompt_that_they_share():
    world = World()
    prompt, opening = [1, *world.words(100)], [2, *world.words(799)]
    world.cached_tokens(prompt, "background")
    flood(world, 100, opening)
    assert [world.cached_tokens([*p, 1], "background") for p in (prompt, opening)] == [101, 800]


def test_a_lower_priority_loses_its_pages_before_an_older_chat_does():
    world = World(pages=21)
    chat, agent, later = ([first, *world.words(79)] for first in (1, 2, 3))
    world.cached_tokens(chat, "interactive")
    world.cached_tokens(agent, "background")
    world.cached_tokens(later, "background")
    assert world.cached_tokens(chat, "interactive") == 79


def test_a_chat_that_never_comes_back_gives_up_its_pages_in_the_end():
    world = World(pages=21)
    world.cached_tokens([1, *world.words(79)], "interactive")
    prompts = [[first, *world.words(79)] for first in (2, 3)]
    hits = [world.cached_tokens(prompt, "background") for prompt in prompts * 100]
    assert max(hits[:10]) <= 8
    assert hits[-2:] == [79, 79]


def test_a_chats_prefix_keeps_its_priority_when_background_work_extends_it():
    world = World(pages=22)
    chat = [1, *world.words(79)]
    world.cached_tokens(chat, "interactive")
    world.cached_tokens([*chat, 5], "background")
    for first in (2, 3):
        world.cached_tokens([first, *world.words(79)], "background")
    assert world.cached_tokens(chat, "interactive") == 79


def test_the_last_holder_of_a_shared_prefix_is_valued_for_all_of_it():
    world = World(pages=32)
    opening, agent = [1, *world.words(79)], [2, *world.words(79)]
    for last in (1, 2):
        world.cached_tokens([*opening, last], "interactive")
    world.cached_tokens(agent, "background")
    world.cached_tokens([3, *world.words(150)], "background")
    assert world.cached_tokens([*opening, 3], "interactive") == 80


def test_a_preempted_request_keeps_its_sequence_until_it_goes_on_or_is_cancelled():
    for cancelled, cached in ((False, 40), (True, 0)):
        world = World(lanes=1, kept=4)
        agent = world.submit(prompt := [1, *world.words(39)], 50, "background")
        world.run(until=lambda agent=agent: agent.generated)
        chats = [world.submit([n, *world.words(39)], 1, "interactive") for n in range(2, 12)]
        world.run(until=lambda chats=chats: chats[0].generated)
        if cancelled:
            world.end(agent, "cancelled")
        assert world.cached_tokens([*prompt, 0], "normal") == cached


def test_a_preempted_request_whose_client_has_stalled_does_not_keep_chats_out_of_the_cache():
    world = World(lanes=1, pages=34)
    stalled = world.submit([1, *world.words(159)], 50, "background")
    world.run(until=lambda: stalled.generated)
    stalled.paused = True
    world.wake(stalled)
    hits = []
    for prompt in [[first, *world.words(79)] for first in (2, 3)] * 2:
        chat = world.submit(prompt, 1, "interactive")
        world.run(until=lambda chat=chat: chat in world.ended)
        hits.append(chat.cached_tokens)
    assert hits == [0, 0, 79, 79]


def test_a_daemon_keeps_a_chats_prompt_through_640_tiny_background_requests(daemons, tiny_model):
    prompt = [5, *range(10, 290)] * 4
    with daemons.start(model=tiny_model).connect() as client:
        client.generate(prompt, max_tokens=1, priority="interactive").result()
        for first in range(10, 20):
            streams = [
                client.generate([first, second], max_tokens=1, priority="background")
                for second in range(10, 74)
            ]
            for stream in streams:
                stream.result()
        again = client.generate(prompt, max_tokens=1, priority="interactive").result()
    assert again.usage.cached_tokens == len(prompt) - 1
