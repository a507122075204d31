"""What the native engine's sequences hold besides whole KV pages: states and windows."""

import ctypes
import mmap
import random

import numpy as np
import pytest

from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.native.cache_shape import CacheShape
from laneway_engine.native.engine import NativeEngine
from laneway_engine.native.kv import KVStore
from tests.support import tiny

STATEFUL = ["lfm2", "qwen3_5", "gpt_oss", "gemma4"]


def shape_of(name, cache_dir, kv="f16", context=4096):
    weights = PackedWeights.open(tiny.pack(tiny.ARCHITECTURES / name, "q8", cache_dir))
    return weights, CacheShape(weights, kv, context)


def engine_in(pages, name, cache_dir, kv="f16"):
    weights, shape = shape_of(name, cache_dir, kv)
    store = KVStore(shape, pages, lanes=1, max_rows=100)
    sizes = {"threads": 2, "decode_threads": 2, "lanes": 1, "max_rows": 100, "context": 4096}
    return NativeEngine(weights, store, KernelFamily(), **sizes), store


@pytest.mark.parametrize("name", STATEFUL)
def test_any_order_of_drafts_forks_and_dropped_steps_gives_the_bits_of_the_tokens(
    family, cache_dir, name
):
    engine, alone = (tiny.load_engine(tiny.ARCHITECTURES / name, cache_dir, family) for _ in "ab")
    rng, tokens, interrupt = random.Random(name), {0: [], 1: [], 2: []}, ctypes.c_uint64(1)
    for number in range(3, 43):
        spans = [
            Span(s, rng.choices(range(301), k=count), rng.randint(1, count))
            for s in rng.sample(list(tokens), 3)
            for count in [rng.choice([1, 2, 5, 40])]
        ]
        if rng.random() < 0.2:
            assert engine.step(spans, ctypes.addressof(interrupt)) is None
            continue
        rows = engine.step(spans).copy()
        for span in spans:
            whole = tokens[span.sequence] + span.tokens
            ours, rows = np.vsplit(rows, [span.logit_rows])
            assert ours.tobytes() == alone.step([Span(0, whole, span.logit_rows)]).tobytes()
            alone.drop(0)
            tokens[span.sequence] = whole[: len(whole) - rng.randrange(span.logit_rows)]
            engine.cut(span.sequence, len(tokens[span.sequence]))
        if rng.random() < 0.4:
            engine.fork(source := spans[0].sequence, number, len(tokens[source]))
            tokens[number] = tokens[source]
            engine.drop(gone := rng.choice(list(tokens)))
            del tokens[gone]
        engine.audit()


@pytest.mark.parametrize("name", STATEFUL)
def test_a_state_is_never_taken_for_that_of_fewer_tokens(cache_dir, name):
    engine = tiny.load_engine(tiny.ARCHITECTURES / name, cache_dir, KernelFamily())
    engine.step([Span(1, [5] * 80, 3)])
    with pytest.raises(ValueError, match="no state at 77 tokens"):
        engine.cut(1, 77)
    with pytest.raises(ValueError, match="no state at 79 tokens"):
        engine.fork(1, 2, 79)


def test_layers_with_a_window_hold_only_its_pages(cache_dir):
    engine, store = engine_in(40, "gemma3_text", cache_dir)  # two layers of its three have one
    assert engine.info.longest == 36 * 32
    for _ in range(12):
        engine.step([Span(1, [5] * 96, 1)])
    assert engine.pages_used == 40
    assert resident_bytes(store.tables[1]) <= 6 * store.tables[1].slot_bytes


@pytest.mark.parametrize(("name", "context"), [("mistral", 4096), ("gemma3_text", 11)])
def test_a_window_in_every_layer_or_as_long_as_the_context_is_kept_whole(cache_dir, name, context):
    _, shape = shape_of(name, cache_dir, context=context)
    assert (shape.windowed, bool(shape.cost)) == ([], False)


def resident_bytes(arena):
    size = arena.slots * arena.slot_bytes
    flags = (ctypes.c_char * -(-size // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(arena.address(0)), size, flags)
    return int((np.frombuffer(flags, np.uint8) & 1).sum()) * mmap.PAGESIZE


def test_pages_and_states_share_one_budget_of_memory(cache_dir):
    engine, store = engine_in(100, "qwen3_5", cache_dir)
    for _ in range(engine.info.longest // 32):
        engine.step([Span(1, [5] * 32, 1)])
    engine.drop(1)
    for sequence in range(8):
        engine.focus([sequence])
        engine.step([Span(sequence, [5], 1)])
    assert engine.pages_used <= 100
    assert resident_bytes(store.tables[0]) + resident_bytes(store.states) <= store.size


@pytest.mark.parametrize("kv", ["q8", "f16"])
def test_only_a_layer_with_a_large_key_bias_gets_a_wider_cache(cache_dir, kv):
    assert list(shape_of("qwen2-outliers", cache_dir, kv)[1].types.values()) == ["f32", kv]
