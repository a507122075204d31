"""Models with a recurrent state or a sliding window, in the simulation and in a real daemon."""

import random

import numpy as np
import pytest

from tests.support import tiny
from tests.support.simulation import EOS, World

SAMPLED = {"seed": 3, "temperature": 1.0, "max_tokens": 40, "ignore_eos": True}


def hybrid(**options):
    return World(state="hybrid", **{"pages": 2000, "kept": 64} | options)


def computed_for(world, prompt, max_tokens=1):
    job = world.submit(prompt, max_tokens, message_ends=[EOS])
    world.run()
    return len(prompt) - job.cached_tokens


def test_a_prompt_resumes_at_the_message_where_it_parts_from_an_earlier_one():
    world = hybrid()
    system, first, last = ([*world.words(count), EOS] for count in (700, 900, 600))
    assert computed_for(world, [*system, *first, *last, 1, 2, 3]) == 2206
    assert computed_for(world, [*system, *first, *last, 1, 2, 4, 5]) == 4
    assert computed_for(world, [*system, *first, EOS, 7]) == 2
    assert computed_for(world, [*system, EOS, 7]) == 2
    world.check()


@pytest.mark.parametrize("changed", [1, 200, 300, 1000, 1900, 3990, 4500])
def test_an_edit_costs_what_follows_it_and_256_or_far_back_twice_what_follows(changed):
    world = hybrid(pages=20000)
    prompt = world.words(4000 if changed < 4000 else 10000)
    computed_for(world, prompt)
    edited = [*prompt[:-changed], *[prompt[-changed] % 31 + 1] * changed]
    assert changed <= computed_for(world, edited) <= changed + (256 if changed < 4000 else changed)


def test_a_third_prompt_resumes_where_the_second_left_the_first():
    world = hybrid()
    opening = world.words(333)
    costs = [computed_for(world, [*opening, first, *world.words(1899)]) for first in (1, 2, 3)]
    assert costs[1] > 1900 == costs[2]


def test_prompts_that_arrive_together_compute_their_opening_once_though_lanes_are_short():
    world = hybrid(lanes=2)
    opening = world.words(1000)
    for first in range(1, 7):
        world.submit([*opening, first, *world.words(599)], 1)
    world.run()
    world.check()
    assert world.totals.computed_tokens == 1000 + 6 * 600


def test_a_turn_that_changes_the_end_of_a_long_reply_does_not_compute_all_of_it_again():
    world = hybrid()
    job = world.submit(world.words(100), 1000)
    world.run()
    assert len(world.schedulers[0].lane_table.prefix_cache) == 3  # the prompt, one more, the end
    assert computed_for(world, [*job.tokens[:-3].tolist(), EOS, 1]) <= 256 + 2


def test_checkpoints_are_thinned_out_before_a_sequence_is_lost():
    world = World(state="large state", pages=2 * 69 + 46, page_tokens=32, kept=64)
    a, b = ([first, *world.words(2199)] for first in (1, 2))
    for prompt in (a, b):
        computed_for(world, prompt)
    assert len(world.schedulers[0].lane_table.prefix_cache) < 6
    assert computed_for(world, [*a, 1]) <= 258
    world.check()


@pytest.mark.parametrize(("spare", "most_lost"), [(-2, 520), (0, 520), (60, 0)])
def test_a_preempted_request_loses_little_to_a_chat_or_to_its_checkpoints(spare, most_lost):
    world = World(state="large state", lanes=1, pages=79 + 49 + spare, page_tokens=32, kept=64)
    batch = world.submit(world.words(2200), 50, "background")
    world.run(until=lambda: batch.generated > 3)
    world.submit(world.words(1060), 1, "interactive")
    world.run()
    world.check()
    assert world.totals.preemptions == 1
    assert world.totals.computed_tokens <= 2249 + 1060 + most_lost


@pytest.mark.parametrize("name", ["qwen3_5_moe", pytest.param("gemma4", marks=pytest.mark.long)])
def test_each_turn_of_an_agent_computes_only_what_is_new_and_equals_a_cold_reply(
    daemons, tmp_path, name
):
    def message(role, length):
        return {"role": role, "content": "".join(rng.choices("bcdo", k=length))}

    def ask(client, messages):
        return client.chat(messages, **SAMPLED).result()

    rng, folder = random.Random(0), tiny.copy_with_long_context(name, tmp_path / name)
    system, question, answer = (
        message("system", 3400),
        message("user", 600),
        message("assistant", 70),
    )
    second_turn = [system, question, answer, message("user", 500)]
    chats = [  # each with the number of its last messages that are new
        (second_turn, 2),  # in which the first turn's reasoning is gone
        ([*second_turn[:3], message("user", 450)], 1),
        ([system, message("user", 300)], 1),
    ]
    with daemons.start(model=folder).connect() as client:
        first = ask(client, [system, question])
        warm = [ask(client, messages) for messages, _ in chats]
        prompt = rng.choices(range(3, 250), k=4000)
        extended = [*prompt, *client.generate(prompt, **SAMPLED).result().tokens, 7, 8, 9]
        warm.append(client.generate(extended, **SAMPLED).result())
    assert first.usage.prompt_tokens > 4000
    for (messages, new), reply in zip(chats, warm, strict=False):
        new_tokens = sum(len(each["content"]) for each in messages[-new:])
        assert new_tokens < reply.usage.prompt_tokens - reply.usage.cached_tokens < new_tokens + 50
    assert warm[-1].usage.cached_tokens == len(extended) - 4

    with daemons.start(model=folder, share_prefixes="off", speculate="off").connect() as client:
        cold = [ask(client, messages) for messages, _ in chats]
        cold.append(client.generate(extended, **SAMPLED).result())
    assert [reply.usage.cached_tokens for reply in cold] == [0] * 4
    assert [reply.tokens for reply in warm] == [reply.tokens for reply in cold]


def test_a_hybrids_logits_outlast_drafts_grammars_preemptions_and_kills(daemons, tmp_path):
    folder = tiny.copy_with_long_context("qwen3_5_moe", tmp_path / "model")
    paced = SAMPLED | {"logits": True, "max_tokens": 90, "priority": "background"}
    requests = [
        ([5, 6, 7, 8] * 30, paced | {"temperature": 0}),  # which soon repeats itself
        ("hello", paced | {"ignore_eos": False, "regex": "([a-e]{3} hello hello )+x{90}"}),
        (list(range(3, 300)), paced),
    ]
    with daemons.start(model=folder, speculate="off").connect() as client:
        wanted = [list(client.generate(prompt, **options)) for prompt, options in requests]
    daemon = daemons.start(model=folder, lanes=2, kv_tokens=512)
    with daemon.connect() as client:
        streams = [client.generate(prompt, **options) for prompt, options in requests]
        got = [[next(stream) for _ in range(4)] for stream in streams]
        daemon.signal_worker()
        for stream, deltas, solo in zip(streams, got, wanted, strict=True):
            deltas += stream
            assert [t for d in deltas for t in d.tokens] == [t for d in solo for t in d.tokens]
            rows = (np.vstack([d.logits for d in each if d.tokens]) for each in (deltas, solo))
            assert np.array_equal(*rows)
        assert client.status().totals.preemptions
