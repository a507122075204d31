"""Each operation of each kernel family, against NumPy."""

import json

import numpy as np
import pytest

from laneway_engine.contract import Span
from laneway_engine.kernels.binding import (
    KV_CODES,
    Activation,
    CBuffer,
    OpKind,
)
from laneway_engine.sampling.logits import softmax
from tests.support import oracle, tiny
from tests.support.kernels import buffer, normal, operation, relative_error, run


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.mark.parametrize(("pieces", "accumulate"), [(1, False), (1, True), (3, False)])
def test_norm(family, rng, pieces, accumulate):
    x, weight, out = normal(rng, 9, 96) * 50, normal(rng, 96 // pieces), normal(rng, 9, 96)
    x[0] *= 1e-5  # where epsilon matters
    wanted = oracle.norm(x.reshape(9, pieces, -1), weight, 1e-5).reshape(9, 96) + out * accumulate
    op = operation(OpKind.NORM, buffer(out, len(weight)), buffer(x, len(weight)), vectors=[weight])
    op.epsilon, op.accumulate = 1e-5, accumulate
    run(family, op, 9)
    np.testing.assert_allclose(out, wanted, rtol=1e-5, atol=1e-6 * accumulate)


@pytest.mark.parametrize(
    ("kind", "wanted", "rtol"),
    [(Activation.SILU, oracle.gated_silu, 2e-6), (Activation.GELU, oracle.gated_gelu, 1e-5)],
)
def test_gates(family, rng, kind, wanted, rtol):
    x, out = normal(rng, 5, 128) * 4, np.empty((5, 64), np.float32)
    x[0, :6] = [0, 200, -200, 1e30, -1e30, -59]
    run(
        family,
        operation(OpKind.ACTIVATE, buffer(out), *map(buffer, np.hsplit(x, 2)), activation=kind),
        5,
    )
    np.testing.assert_allclose(out, wanted(x[:, :64], x[:, 64:]), rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("dim", [16, 80])
def test_rope_turns_queries_and_keys_and_leaves_values(family, rng, dim):
    frequencies = (10000 ** -np.linspace(0, 1, dim // 2)).astype(np.float32)
    angles, qkv = np.empty((6, dim), np.float32), normal(rng, 6, 4 * dim)
    wanted = qkv.reshape(6, 4, dim).astype(np.float64)
    wanted[:, :3] = oracle.rope(wanted[:, :3], np.arange(8000, 8006), frequencies)
    run(
        family,
        operation(OpKind.ANGLES, buffer(angles), vectors=[frequencies]),
        6,
        position=8000,
    )
    run(family, operation(OpKind.ROPE, buffer(qkv[:, : 3 * dim], dim), buffer(angles)), 6)
    np.testing.assert_allclose(qkv, wanted.reshape(6, -1), atol=1e-6)


ATTENTION_SHAPES = [
    (3, 1, 64, 0),
    (2, 2, 16, 0),
    (4, 1, 48, 0),
    (5, 1, 32, 0),
    (7, 1, 128, 0),
    (2, 1, 256, 0),
    (2, 1, 512, 0),
    (1, 1, 16, 1),
    (2, 1, 48, 21),
    (3, 1, 32, 270),
]


def random_heads(rng, heads, kv_heads, dim):
    qkv = normal(rng, 290, (heads + 2 * kv_heads) * dim) * np.float32(1.5)
    qkv[:, -1] *= 1e-5  # subnormal as f16
    return np.split(qkv.reshape(290, -1, dim), [heads, heads + kv_heads], axis=1)


def attend(family, rng, q, k, v, kv_type, window=0):
    """Runs in uneven steps, over scattered pages that are full of stale values."""
    (length, heads, dim), kv_heads = q.shape, k.shape[1]
    kv = np.full((kv_heads, 12, 2 * 32 * dim * 4), 0xFF, np.uint8)  # NaN in every type
    pages, out = rng.permutation(12).astype(np.int32), np.empty((length, heads * dim), np.float32)
    cache = {"kv_heads": kv_heads, "kv_type": KV_CODES[kv_type], "pool_pages": 12}
    cache |= {"kv": kv.ctypes.data, "window": window, "scale": dim**-0.5}
    parts = [part.reshape(length, -1) for part in (q, k, v)]
    for start, stop in [(0, 1), (1, 3), (3, 253), (253, 259), (259, 260), (260, length)]:
        queries, keys, values = (buffer(part[start:], dim) for part in parts)
        ops = [
            operation(OpKind.STORE_KV, CBuffer(), keys, values, **cache),
            operation(OpKind.ATTENTION, buffer(out[start:], dim), queries, **cache),
        ]
        run(family, ops, stop - start, position=start, pages=pages)
    return out


@pytest.mark.parametrize("kv_type", ["f16", "f32", "q8"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), ATTENTION_SHAPES)
def test_attention_in_floats(family, rng, kv_type, heads, kv_heads, dim, window):
    qkv = random_heads(rng, heads, kv_heads, dim)
    out, wanted = (
        attend(family, rng, *qkv, kv_type, window),
        oracle.attention(*qkv, kv_type, window),
    )
    np.testing.assert_allclose(out, wanted, atol=2e-5)
    np.testing.assert_allclose(out[:, -1], wanted[:, -1], atol=2e-10)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), ATTENTION_SHAPES)
def test_attention_in_integers_is_as_close_as_an_f16_cache(
    family, rng, heads, kv_heads, dim, window
):
    qkv = random_heads(rng, heads, kv_heads, dim)
    exact, halves = (oracle.attention(*qkv, kv_type, window) for kv_type in ("f32", "f16"))
    out = attend(family, rng, *qkv, "q16", window)
    assert relative_error(out, exact) < relative_error(halves, exact)


@pytest.mark.parametrize("dim", [16, 512])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_of_q16_do_not_overflow(family, rng, dim, sign):
    """Keys point along the query, and equal weights meet values that are all at their peak."""
    q, k, v = (np.full((290, 1, dim), x, np.float32) for x in (0.25, sign * 0.25, sign * 7e4))
    np.testing.assert_allclose(attend(family, rng, q, k, v, "q16"), sign * 7e4, rtol=5e-4)
    k[1::2], v[1::2] = 0, 0
    wanted = oracle.attention(q, k, v, "f32")
    np.testing.assert_allclose(attend(family, rng, q, k, v, "q16"), wanted, rtol=5e-4)


def test_q16_keeps_small_weights_beside_an_attention_sink(family, rng):
    q, k, v = random_heads(rng, 1, 1, 64)
    q[:, 0, 0], k[0, 0, 0] = 8, 12  # the first position takes nearly all the weight
    v[0] *= 1e-3
    assert (
        relative_error(attend(family, rng, q, k, v, "q16"), oracle.attention(q, k, v, "f32")) < 1e-3
    )


@pytest.mark.parametrize(
    ("renormalise", "total"), [(True, 2 * np.e**2 + np.e), (False, 2 * np.e**2 + 2 * np.e + 1)]
)
def test_a_tie_between_experts_goes_to_the_lower_index(family, renormalise, total):
    scores, out = np.float32([[1, 2, 0, 1, 2], [np.nan] * 5]), np.empty((2, 6), np.float32)
    run(family, operation(OpKind.CHOOSE, buffer(out), buffer(scores), renormalise=renormalise), 2)
    assert out[:, 3:].tolist() == [[1, 4, 0], [0, 1, 2]]
    np.testing.assert_allclose(out[0, :3], np.exp([2, 2, 1]) / total, rtol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 16, 17, 5003])
def test_softmax_weights(family, rng, count):
    logits = normal(rng, count) * 5
    got = softmax(family, logits, 0.5)
    wanted = np.exp((logits.astype(np.float64) - logits.max()) / 2)
    np.testing.assert_allclose(got.weights, wanted, rtol=3e-6)
    assert (got.peak, got.total) == (logits.max(), pytest.approx(wanted.sum(), rel=1e-6))


@pytest.mark.parametrize(("weight_type", "most"), [("bf16", 0.01), ("q8", 0.04), ("q4", 0.3)])
@pytest.mark.parametrize(
    "changes",
    [{}, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 32}],
    ids=["plain", "tied with biases"],
)
def test_a_whole_pass(family, rng, tmp_path, weight_type, most, changes):
    config, tokens = tiny.config(**changes), rng.integers(301, size=70).tolist()
    engine = tiny.load_engine(
        tiny.write_checkpoint(tmp_path, **changes), tmp_path, family, weight_type
    )
    wanted = oracle.llama(config, tiny.random_tensors(config), tokens)
    assert relative_error(engine.step([Span(1, tokens, 70)]), wanted) < most


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "lfm2", "qwen3_5_moe"])
def test_the_operations_of_sparse_and_hybrid_models_match_transformers(family, cache_dir, name):
    reference = json.loads((tiny.ARCHITECTURES / name / "reference.json").read_text())
    *given, _ = tokens = reference["tokens"][:80]
    engine = tiny.load_engine(tiny.ARCHITECTURES / name, cache_dir, family, "bf16", kv="f32")
    chunks = (given[at : at + 17] for at in range(0, len(given), 17))
    rows = np.vstack([engine.step([Span(1, chunk, len(chunk))]).copy() for chunk in chunks])
    logprobs = oracle.log_softmax(rows)[range(79), tokens[1:]]
    np.testing.assert_allclose(logprobs, reference["logprobs"][:79], atol=3e-4)
