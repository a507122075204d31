import random
from collections import Counter

import numpy as np
import pytest

from laneway_abi.processes.plans import LaneSettings
from laneway_abi.protocol import options as o
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.sampling.logits import (
    encode_logprobs,
    largest_indices,
    nucleus_indices,
    softmax,
)
from laneway_engine.sampling.sampler import Sampler, draw_key
from tests.support.oracle import log_softmax

GREEDY = o.Temperature(0)


def draw(chain, logits, prompt=(), reply=(), seed=0, mask=None):
    sampler = Sampler(KernelFamily(), LaneSettings(len(prompt), 100, chain, seed))
    return sampler.draw(np.array(logits, np.float32), [*prompt, *reply], mask)


def distribution(chain, logits, prompt, reply):
    """The chain, applied in the plainest way."""
    x = logits.astype(np.float64)
    for stage in chain:
        order, p = np.argsort(-x, kind="stable"), np.exp(log_softmax(x))
        match stage:
            case o.Temperature(t):
                x = x / t
            case o.TopK(k):
                x[order[k:]] = -np.inf
            case o.TopP(top):
                x[order[np.searchsorted(p[order].cumsum(), top) + 1 :]] = -np.inf
            case o.MinP(least):
                x[p < least * p.max()] = -np.inf
            case o.LogitBias(bias):
                x[list(bias)] += list(bias.values())
            case o.TypicalP(top):
                surprise = -np.log(p, where=p > 0, out=np.full_like(p, -1e9))
                nearest = np.argsort(abs(surprise - p @ surprise))
                x[nearest[np.searchsorted(p[nearest].cumsum(), top) + 1 :]] = -np.inf
            case o.RepetitionPenalty(penalty, window):
                for token in set([*prompt, *reply][-window:]):
                    x[token] *= 1 / penalty if x[token] > 0 else penalty
            case o.PresencePenalty(penalty, window):
                x[list(set([*prompt, *reply][-window:] if window else reply))] -= penalty
            case o.FrequencyPenalty(penalty, window):
                np.subtract.at(x, [*prompt, *reply][-window:] if window else reply, penalty)
    return np.exp(log_softmax(x))


@pytest.mark.parametrize("seed", range(20))
def test_draws_follow_the_chain_in_the_given_order(seed):
    rng = random.Random(seed)
    stages = [
        o.Temperature(rng.choice([0.5, 2])),
        o.TopK(9),
        o.TopP(0.85),
        o.MinP(0.08),
        o.LogitBias({1: 1.5, 4: -1}),
        o.RepetitionPenalty(1.6),
        o.PresencePenalty(0.6),
        o.FrequencyPenalty(0.4),
        o.TypicalP(0.6),
        o.RepetitionPenalty(2.5, 2),
        o.PresencePenalty(1.1, 6),
        o.FrequencyPenalty(0.7, 4),
    ]
    chain = rng.sample(stages, rng.randint(3, 8))
    logits, prompt, reply = (
        np.array([rng.gauss(0, 1) for _ in range(14)], np.float32),
        [0, 1, 2],
        [3, 3, 3, 5, 1],
    )
    counts = Counter(draw(chain, logits, prompt, reply, seed) for seed in range(1200))
    wanted = distribution(chain, logits, prompt, reply)
    got = np.array([counts[token] for token in range(14)]) / 1200
    assert not got[wanted == 0].any()
    assert (abs(got - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / 1200) + 1e-9).all()


@pytest.mark.parametrize("chain", [[], [o.TopK(40)], [o.TopP(0.95), o.Temperature(1.5)]], ids=str)
def test_similar_logits_draw_the_same_token_from_one_seed(chain):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(500) * 2
    others = logits + rng.standard_normal(500) * 0.2
    pairs = [[draw(chain, row, seed=seed) for row in (logits, others)] for seed in range(400)]
    assert len({own for own, _ in pairs}) > 30  # so two independent draws would seldom agree
    assert sum(own == other for own, other in pairs) > 0.8 * 400


def test_a_lane_that_moves_draws_as_one_that_stayed():
    rng = np.random.default_rng(0)
    settings = LaneSettings(3, 100, [o.RepetitionPenalty(1.3), o.FrequencyPenalty(0.2)], seed=5)
    stayed, tokens = Sampler(KernelFamily(), settings), [1, 1, 2]
    for row in rng.standard_normal((80, 40), np.float32):
        before = row.copy()
        token = stayed.draw(row, tokens)
        assert token == Sampler(KernelFamily(), settings).draw(row, tokens)
        assert (row == before).all()
        tokens.append(token)


def test_a_draw_depends_on_its_seed_branch_and_number():
    assert (draw_key(0, 0, 0) >> 11) / 2**53 == 0.156742553465558
    assert len({draw_key(*key) for key in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]}) == 4


@pytest.mark.parametrize(
    ("stage", "token"),
    [
        (o.LogitBias({3: 2}), 3),
        (o.LogitBias({0: -np.inf}), 1),
        (o.RepetitionPenalty(1.5), 2),
        (o.PresencePenalty(1), 1),
        (o.FrequencyPenalty(0.06), 1),
    ],
)
def test_penalties_and_bias_apply_at_temperature_zero(stage, token):
    assert draw([stage, GREEDY], [3, 2.9, 2.5, 2], prompt=[1], reply=[0, 0]) == token


@pytest.mark.parametrize(
    "chain", [[o.Temperature(1e-9)], [o.TopP(0)], [o.MinP(1)], [o.Temperature(1e-3)] * 16]
)
def test_extreme_settings_are_greedy(chain):
    assert {draw(chain, [1, 1.001, -50], seed=seed) for seed in range(30)} == {1}


def test_banning_every_token_still_draws_one():
    assert draw([o.LogitBias(dict.fromkeys(range(3), -np.inf)), o.TopP(0.5)], [1, 2, 3]) in range(3)


def test_a_mask_comes_before_the_chain():
    assert draw([o.TopK(1)], [9, 1, 2], mask=bytes([0b110])) == 2


@pytest.mark.parametrize("k", [1, 2, 40, 999, 5000])
def test_largest_is_a_stable_sort_cut_short(k):
    values = np.random.default_rng(k).integers(-200, 200, 999).astype(np.float32)
    assert largest_indices(values, k).tolist() == np.argsort(-values, kind="stable")[:k].tolist()


@pytest.mark.parametrize("spread", [0, 0.01, 1, 8])
@pytest.mark.parametrize("p", [0.1001, 0.9001, 0.9991])
def test_the_nucleus_is_what_a_full_sort_gives(spread, p):
    logits = np.random.default_rng(3).standard_normal(4000, np.float32) * np.float32(spread)
    weights = softmax(KernelFamily(), logits)
    order = np.argsort(-weights.weights, kind="stable")
    count = np.searchsorted(weights.weights[order].cumsum(dtype=np.float64), p * weights.total) + 1
    assert sorted(nucleus_indices(weights, p)) == sorted(order[:count])


def test_log_probabilities_are_finite_even_for_a_hopeless_token():
    logits = np.array([0, 5, -300, 4], np.float32)
    words = np.array(encode_logprobs(KernelFamily(), logits, 2, 2), np.uint32)
    np.testing.assert_allclose(
        words[:3].view(np.float32), log_softmax(logits)[[2, 1, 3]], rtol=1e-6
    )
    assert words[3:].tolist() == [1, 3]
