"""The first promise: logits depend on the tokens alone, bit for bit."""

import ctypes
import random
from functools import partial

import numpy as np
import pytest

from laneway_engine.contract import Span
from tests.support import tiny

EVERY_KV = ("llama", "mistral", "qwen3", "gemma4")  # the others' rarer KV types are long tests
SHAPES = [
    {},
    {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 48},
    {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 32, "attention_bias": True},
]


def run_in_random_steps(engine, rng, sequences, computed):
    """Yields (sequence, position, row) for some rows of each step, until all are computed."""
    while unfinished := [s for s in sequences if computed[s] < len(sequences[s])]:
        spans = []
        for sequence in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start = computed[sequence]
            tokens = sequences[sequence][start : start + rng.choice([1, 1, 1, 2, 5, 7, 33, 100])]
            spans.append(Span(sequence, tokens, rng.randint(0, len(tokens))))
        rows = iter(engine.step(spans))
        for span in spans:
            computed[span.sequence] += len(span.tokens)
            end = computed[span.sequence]
            for position in range(end - span.logit_rows, end):
                yield span.sequence, position, next(rows)


@pytest.mark.parametrize("weights", ["q8", "q4", "bf16"])
@pytest.mark.parametrize("seed", range(len(SHAPES)))
def test_batch_mates_chunks_threads_and_forks_change_nothing(family, tmp_path, weights, seed):
    folder = tiny.write_checkpoint(tmp_path, seed=seed, **SHAPES[seed])
    check_same_logits(partial(tiny.load_engine, folder, tmp_path, family, weights), seed)


@pytest.mark.parametrize(
    ("name", "kv"),
    [
        pytest.param(name, kv, marks=[pytest.mark.long] * (kv != "q16" and name not in EVERY_KV))
        for name in tiny.ARCHITECTURE_NAMES
        for kv in ("f32", "f16", "q16", "q8")
    ],
)
def test_that_holds_for_every_architecture_and_kv_type(family, cache_dir, name, kv):
    load = partial(tiny.load_engine, tiny.ARCHITECTURES / name, cache_dir, family, kv=kv)
    check_same_logits(load, f"{name} {kv}")


@pytest.mark.parametrize("kv", ["f16", "q16"])
def test_that_holds_for_a_window_of_several_stretches(family, tmp_path, kv):
    folder = tiny.write_checkpoint(tmp_path, model_type="mistral", sliding_window=290)
    check_same_logits(partial(tiny.load_engine, folder, tmp_path, family, kv=kv), 0)


def check_same_logits(load_engine, seed):
    rng = random.Random(seed)
    lengths = [560, 270, *(rng.randint(1, 70) for _ in range(6))]
    sequences = {s: [rng.randrange(301) for _ in range(n)] for s, n in enumerate(lengths)}
    shared = rng.randint(200, 260)
    branch = sequences[0][:shared] + sequences[1][:20]

    solo = load_engine(threads=1)
    wanted = {
        s: solo.step([Span(s, t, len(t))]).copy() for s, t in (sequences | {8: branch}).items()
    }

    for threads in (1, 2):
        engine = load_engine(threads=threads)
        compared = 0
        for sequence, position, row in run_in_random_steps(
            engine, rng, sequences, dict.fromkeys(sequences, 0)
        ):
            assert row.tobytes() == wanted[sequence][position].tobytes()
            compared += 1
        assert compared > 200

        if engine.info.can_cut:
            engine.fork(0, 8, shared)
            engine.cut(0, 505)
        else:
            engine.drop(0)
            engine.step([Span(0, sequences[0][:shared], 3)])
            engine.fork(0, 8, shared)
            engine.step([Span(0, sequences[0][shared:505] + [7] * 40, 45)])  # as if drafted
            engine.cut(0, 505)
        for sequence, tokens, start in ((8, branch, shared), (0, sequences[0][:520], 505)):
            for position in range(start, len(tokens)):  # decode, where the solo run prefilled
                (row,) = engine.step([Span(sequence, [tokens[position]], 1)])
                assert row.tobytes() == wanted[sequence][position].tobytes()
        engine.audit()


def test_a_dropped_step_leaves_no_trace(family, tiny_model, cache_dir):
    engine = tiny.load_engine(tiny_model, cache_dir, family)
    tokens = list(range(100))
    wanted = engine.step([Span(1, tokens, 1)]).copy()
    engine.step([Span(2, tokens[:10], 0)])
    used, interrupt = engine.pages_used, ctypes.c_uint64(1)
    assert engine.step([Span(2, [9] * 90, 1)], ctypes.addressof(interrupt)) is None
    assert (engine.length(2), engine.pages_used) == (10, used)
    interrupt.value = 0
    np.testing.assert_array_equal(
        engine.step([Span(2, tokens[10:], 1)], ctypes.addressof(interrupt)), wanted
    )


@pytest.mark.parametrize("threads", [2, 3, 8, 9, 20])
def test_streams_that_share_a_prefix_get_their_own_logits_on_any_number_of_threads(
    tiny_model, cache_dir, family, threads
):
    prefixes = [[(7 * i + first) % 301 for i in range(300)] for first in range(2)]
    solo = tiny.load_engine(tiny_model, cache_dir, family, kv="q16", threads=1)
    engine = tiny.load_engine(tiny_model, cache_dir, family, kv="q16", threads=threads)
    wanted = []
    for sequence in range(2, 42):
        if sequence < 4:
            for each in (solo, engine):
                each.step([Span(sequence % 2, prefixes[sequence % 2], 0)])
        for each in (solo, engine):
            each.fork(sequence % 2, sequence, 240 + sequence)
        wanted.append(solo.step([Span(sequence, [sequence], 1)]).tobytes())
    rows = engine.step([Span(sequence, [sequence], 1) for sequence in range(2, 42)])
    assert [row.tobytes() for row in rows] == wanted
