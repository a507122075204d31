"""What every engine owes its worker. Only the native one owes equal bits."""

import ctypes
import random
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.plans import Load
from laneway_abi.shared_memory.rings import new_shape
from laneway_engine.contract import LoadError, Span
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.worker.serve import load_engine
from tests.support import oracle, tiny

LOAD = Load(0, None, [], 2, 2, 4, 256, False, 2**30, new_shape(1, 1), new_shape(1, 1))
ENGINES = {  # a model, and its context
    "native": ("tiny_model", None),
    "llama.cpp, one pool": ("tiny_gguf", None),
    "llama.cpp, lanes apart": ("tiny_gguf", 256),
    "llama.cpp, recurrent": ("recurrent_gguf", None),
    "llama.cpp, sliding window": ("sliding_gguf", None),
}
ON_LLAMA_CPP = [pytest.mark.gguf, pytest.mark.gpu]
assert_close = partial(np.testing.assert_allclose, atol=0.03)


@pytest.fixture(
    params=[pytest.param(name, marks=ON_LLAMA_CPP * (name != "native")) for name in ENGINES]
)
def load(request, cache_dir, gpu_layers):
    model, context = ENGINES[request.param]
    path = request.getfixturevalue(model)
    spec = ModelSpec("tiny", str(path), context=context, kv_tokens=2048, micro_batch=64)
    spec = replace(spec, engine="native" if path.is_dir() else "llama.cpp", gpu_layers=gpu_layers)
    gguf_paths = [] if path.is_dir() else [str(path)]
    weights = tiny.pack(path, "bf16", cache_dir) if path.is_dir() else path

    def load(**changes):
        order = replace(LOAD, model=replace(spec, **changes), gguf_paths=gguf_paths)
        with weights.open("rb") as file:
            return load_engine(file, order, KernelFamily())[0]

    return load


@pytest.fixture
def alone(load):
    """The logits after each of some tokens, on an engine that does nothing else."""
    engine = load()

    def logits(tokens):
        rows = [
            engine.step([Span(1, tokens[at : at + 50], len(tokens[at : at + 50]))]).copy()
            for at in range(0, len(tokens), 50)
        ]
        engine.drop(1)
        return np.concatenate(rows)

    return logits


def words(rng, count):
    return [rng.randrange(3, 301) for _ in range(count)]


def test_a_step_gives_the_wanted_rows_of_every_span_in_order(load, alone):
    engine, rng = load(), random.Random(0)
    a, b, c = words(rng, 90), words(rng, 7), words(rng, 30)
    assert not len(engine.step([Span(5, a[:80], 0)]))
    rows = engine.step(
        [Span(9, b, 1), Span(5, a[80:], 3), Span(7, c[:20], 0), Span(2, c, 2)]
    ).copy()
    assert_close(rows, np.concatenate([alone(b)[-1:], alone(a)[-3:], alone(c)[-2:]]))
    assert [engine.length(sequence) for sequence in (9, 5, 7, 2, 404)] == [7, 90, 20, 30, 0]


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_forks_cuts_drops_and_steps_gives_the_logits_of_the_tokens(load, alone, seed):
    engine, rng = load(), random.Random(seed)
    tokens, numbers = {}, iter(range(10**6))
    for _ in range(120):
        sequence = rng.choice(list(tokens)) if tokens else None
        whole = len(tokens.get(sequence, ()))
        length = rng.randint(1, whole) if whole and engine.info.can_cut else whole
        if len(tokens) > 9 or whole > 150:
            engine.drop(sequence)
            del tokens[sequence]
        elif tokens and (luck := rng.random()) < 0.3:
            engine.fork(sequence, target := next(numbers), length)
            tokens[target] = tokens[sequence][:length]
        elif tokens and luck < 0.4 and engine.info.can_cut:
            engine.cut(sequence, length)
            del tokens[sequence][length:]
        else:
            lanes = [
                *rng.sample(list(tokens), min(len(tokens), 3)),
                *[next(numbers)] * (rng.random() < 0.3 or not tokens),
            ]
            engine.focus(lanes)
            spans = [Span(lane, words(rng, rng.choice([1, 1, 4, 25])), 1) for lane in lanes]
            for span, row in zip(spans, engine.step(spans), strict=True):
                tokens.setdefault(span.sequence, []).extend(span.tokens)
                assert_close(row, alone(tokens[span.sequence])[-1])
        engine.audit()
        assert {s: engine.length(s) for s in tokens} == {s: len(t) for s, t in tokens.items()}
        apart = sum(-(-len(each) // engine.info.page_tokens) for each in tokens.values())
        assert engine.pages_used <= apart if engine.info.forks_share else engine.pages_used == apart
    for sequence in tokens:
        engine.drop(sequence)
    assert engine.pages_used == 0


def test_an_interrupted_step_is_dropped_whole_or_else_finished(load, alone):
    engine, tokens, interrupt = load(), words(random.Random(0), 200), ctypes.c_uint64(1)
    engine.step([Span(1, tokens[:10], 0)])
    rest = [Span(1, tokens[10:], 1)]
    rows = engine.step(rest, ctypes.addressof(interrupt))
    assert (rows is None) == engine.info.can_undo
    if rows is None:
        assert engine.length(1) == 10
        engine.audit()
        interrupt.value = 0
        rows = engine.step(rest, ctypes.addressof(interrupt))
    assert_close(rows, alone(tokens)[-1:])


def test_a_forks_latest_step_can_be_undone_unless_the_state_is_recurrent(load, alone, request):
    engine, tokens = load(), words(random.Random(0), 70)
    assert engine.info.can_undo == (request.node.callspec.id != "llama.cpp, recurrent")
    engine.step([Span(1, tokens[:60], 0)])
    engine.fork(1, 2, 60)
    if engine.info.can_undo:
        engine.step([Span(2, [5] * 40, 0)])
        engine.cut(2, 60)
    assert_close(engine.step([Span(2, tokens[60:], 10)]), alone(tokens)[60:])


def test_the_whole_pool_can_be_used(load):
    engine = load(kv_tokens=512)
    assert engine.info.pages * engine.info.page_tokens == 512
    for _ in range(2):
        engine.step([Span(lane, [7 + lane] * 64, 1) for lane in range(4)])
    assert engine.pages_used == engine.info.pages


def test_a_context_beyond_the_models_is_refused(load):
    assert (load(context=None).info.context, load(context=100).info.context) == (4096, 100)
    with pytest.raises(LoadError, match="--context 5000 is more than the model's 4096"):
        load(context=5000)


@pytest.mark.gguf
@pytest.mark.gpu
@pytest.mark.parametrize("load", ["llama.cpp, one pool"], indirect=True)
@pytest.mark.parametrize(
    ("kv", "least", "most"),
    [
        ("f32", 0, 0.002),
        ("f16", 0, 0.003),
        ("q8", 0.001, 0.01),
        ("q5_1", 0.005, 0.05),
        ("q5_0", 0.005, 0.06),
        ("q4_1", 0.02, 0.1),
        ("q4_0", 0.02, 0.12),
    ],
)
def test_llama_cpp_computes_the_model_with_each_kv_type(load, gpu_layers, kv, least, most):
    most += 0.001 if gpu_layers else 0  # a GPU computes in float16
    config, tokens = tiny.config(head_dim=32), words(random.Random(0), 60)
    wanted = oracle.llama(config, tiny.random_tensors(config), tokens)
    assert least < np.abs(load(kv=kv).step([Span(1, tokens, 60)]) - wanted).mean() < most


@pytest.mark.gguf
@pytest.mark.parametrize(("kv", "value_bytes"), [("f16", 2), ("q4_0", 18 / 32)])
def test_llama_cpps_memory_is_counted_from_every_layer_and_state(ggufs, tmp_path, kv, value_bytes):
    path = ggufs.write_lfm2(tmp_path / "hybrid.gguf", [0, 4, 0, 2], kernel=65)
    spec = ModelSpec("hybrid", str(path), "llama.cpp", kv=kv, kv_tokens=1024)
    with path.open("rb") as file:
        info = load_engine(file, replace(LOAD, model=spec, gguf_paths=[str(path)]), None)[0].info
    token_bytes, state_bytes = 2 * (4 + 2) * 64 * value_bytes, 2 * 64 * 256 * 4
    in_llama_cpp = 1024 * token_bytes + info.lanes * state_bytes
    parked = 1024 * token_bytes + info.max_sequences * state_bytes
    assert info.kv_bytes == pytest.approx(in_llama_cpp + parked, rel=0.02)
