"""A draft model's guesses, with real engines and given costs."""

import random

import pytest

from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol import options as o
from laneway_engine.contract import Span
from laneway_engine.hooks.base import Hook
from laneway_engine.hooks.draft_model import SEQUENCES, DraftCosts, DraftModel, DraftModelHook
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.sampler import Sampler
from tests.support import tiny

FAMILY, CHEAP = KernelFamily(), DraftCosts(0.05, 0.05)
CHAIN = [o.Temperature(1.2), o.TopK(40)]


def words(count, seed=0):
    return random.Random(seed).choices(range(3, 250), k=count)


def reply_of(engine, settings, prompt):
    tokens, sampler, new = list(prompt), Sampler(FAMILY, settings), prompt
    for _ in range(settings.max_tokens):
        new = [sampler.draw(engine.step([Span(1, new, 1)])[0], tokens)]
        tokens += new
    engine.drop(1)
    return tokens


def steps_for(target, model, prompt, length=120):
    """The lengths of the drafts in the steps that a reply takes."""
    settings = LaneSettings(len(prompt), length, CHAIN, seed=4)
    tokens, at = reply_of(target, settings, prompt), len(prompt) + 1
    hook, drafts = DraftModelHook(model, settings, Hook()), []
    while at < len(tokens):
        drafts.append(len(draft := hook.propose(tokens[:at], 11).draft))
        wrong = (n for n, token in enumerate(draft) if [token] != tokens[at + n : at + n + 1])
        at += 1 + next(wrong, len(draft))
    return drafts


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4"])
def test_a_like_model_saves_most_steps_of_a_sampled_reply_in_every_turn(tmp_path, name):
    folder = tiny.copy_with_long_context(name, tmp_path / "model")
    target, small = (tiny.load_engine(folder, tmp_path, FAMILY, it) for it in ("bf16", "q8"))
    model = DraftModel(small, FAMILY, CHEAP, target.info.vocabulary)
    for prompt in (words(40), words(40) + words(20, 1), words(30, 2), words(30, 3)):
        assert len(steps_for(target, model, prompt)) < 45
    small.audit()
    assert sum(bool(small.length(number)) for number in range(1000)) == SEQUENCES


def test_a_long_prompt_is_read_a_little_at_a_time_and_only_its_end(tiny_model, tmp_path):
    target, small = (
        tiny.load_engine(tiny_model, tmp_path, FAMILY, max_rows=3000) for _ in range(2)
    )
    model = DraftModel(small, FAMILY, CHEAP, target.info.vocabulary)
    assert not any(steps_for(target, model, words(2900), 20))
    assert small.pages_used == 0
    assert any(steps_for(target, model, words(2900), 100))
    assert 16 < small.pages_used <= 32


@pytest.mark.parametrize(("seed", "guess_cost"), [(1, 0.2), (0, 0.9)], ids=["wrong", "slow"])
def test_a_model_that_is_wrong_or_slow_is_only_probed(tiny_model, tmp_path, seed, guess_cost):
    other = tiny.write_checkpoint(tmp_path / "other", seed=seed)
    target, small = (tiny.load_engine(it, tmp_path, FAMILY) for it in (tiny_model, other))
    model = DraftModel(small, FAMILY, DraftCosts(guess_cost, 0.1), target.info.vocabulary)
    late = steps_for(target, model, words(600), 400)[-160:]
    assert 8 <= sum(late) <= 20


def test_two_lanes_with_one_opening_each_get_drafts(tiny_model, tmp_path):
    model = DraftModel(tiny.load_engine(tiny_model, tmp_path, FAMILY), FAMILY, CHEAP, 260)
    sampler = Sampler(FAMILY, LaneSettings(0, 99, CHAIN))
    lanes = [words(200) + words(150, seed) for seed in (1, 2)]
    drafts = [model.guess(tokens[: 300 + n], sampler, 99, 5) for n in range(40) for tokens in lanes]
    assert all(drafts[-40:])


def test_logits_that_are_not_numbers_give_no_draft(tiny_model, tmp_path):
    engine = tiny.load_engine(tiny_model, tmp_path, FAMILY)
    engine.step = lambda spans, step=engine.step: step(spans) * float("nan")
    sampler = Sampler(FAMILY, LaneSettings(0, 99, [o.TopP(0.9)]))
    assert DraftModel(engine, FAMILY, CHEAP, 260).guess(words(9), sampler, 1, 5) == []
