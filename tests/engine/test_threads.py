"""Where the native engine's threads run, and how many of them decode."""

import os
from collections import Counter
from pathlib import Path

import pytest

from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.native.cache_shape import CacheShape
from laneway_engine.native.engine import NativeEngine
from laneway_engine.native.kv import KVStore
from laneway_engine.native.threads import (
    STEPS_BETWEEN_TRIALS,
    TRIAL_ROUNDS,
    DecodeThreads,
    StepKind,
)
from tests.support import tiny


def decode(chooser, rows, seconds, steps=100, depth=0):
    counts, kind = [], StepKind.of(rows, depth)
    for _ in range(steps):
        counts.append(chooser.next_count(kind))
        chooser.record(kind, counts[-1], seconds[counts[-1]])
    return counts


def test_each_size_of_batch_gets_its_fastest_count_after_an_interleaved_trial():
    chooser = DecodeThreads([14, 6, 20])
    one, eight = decode(chooser, 1, {14: 5, 6: 4, 20: 7}), decode(chooser, 8, {14: 9, 6: 12, 20: 8})
    trial = [14, 6, 20] * TRIAL_ROUNDS
    assert (one, eight) == (trial + [6] * 85, trial + [20] * 85)


def test_a_deep_step_is_not_held_to_a_shallow_ones_choice():
    chooser = DecodeThreads([16, 8])
    assert decode(chooser, 2, {16: 2, 8: 1})[-1] == 8
    assert decode(chooser, 3, {16: 1, 8: 2}, depth=1000)[-1] == 8
    assert decode(chooser, 3, {16: 1, 8: 2}, depth=16_000)[-1] == 16


def test_fewer_threads_win_a_near_tie():
    assert decode(DecodeThreads([16, 8]), 1, {16: 1.0, 8: 1.01})[-1] == 8


def test_a_stalled_step_and_a_dropped_one_decide_nothing():
    chooser = DecodeThreads([16, 8])
    kind = StepKind.of(1, 0)
    chooser.record(kind, chooser.next_count(kind), 1000)
    chooser.next_count(kind)
    assert decode(chooser, 1, {16: 1, 8: 2})[-1] == 16


def test_the_choice_follows_a_change_in_the_machines_load():
    chooser = DecodeThreads([16, 8])
    decode(chooser, 1, {16: 1, 8: 2})
    later = decode(chooser, 1, {16: 3, 8: 2}, STEPS_BETWEEN_TRIALS)
    assert (later[0], later[-1], Counter(later)[8] < 120) == (16, 8, True)


@pytest.fixture
def load(tiny_model, cache_dir):
    def build(**threads):
        weights = PackedWeights.open(tiny.pack(tiny_model, "q8", cache_dir))
        store = KVStore(CacheShape(weights, "q16", 256), 8, lanes=1, max_rows=8)
        sizes = {"lanes": 1, "max_rows": 8, "context": 256}
        return NativeEngine(weights, store, KernelFamily(), **sizes, **threads)

    return build


def test_trials_change_no_logit(load):
    fixed = load(threads=1, decode_threads=1)
    timed = load(threads=20, decode_threads=10, decode_choices=[10, 4, 20])
    for token in range(200):
        step = [Span(1, [token], 1)]
        assert timed.step(step).tobytes() == fixed.step(step).tobytes()


def test_helper_threads_are_kept_on_their_cpus(load):
    cpus, before = os.sched_getaffinity(0), set(Path("/proc/self/task").iterdir())
    engine = load(threads=3, decode_threads=3, thread_cpus=[[min(cpus)], [max(cpus)], [min(cpus)]])
    helpers = sorted(int(task.name) for task in set(Path("/proc/self/task").iterdir()) - before)
    assert [os.sched_getaffinity(helper) for helper in helpers] == [{max(cpus)}, {min(cpus)}]
    assert os.sched_getaffinity(0) == cpus
    assert len(engine.step([Span(1, [1, 2, 3], 1)])) == 1
