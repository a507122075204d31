"""Each operation of each kernel family, against NumPy."""

import ctypes

import numpy as np
import pytest

from laneway_engine.contract import Span
from laneway_engine.kernels.binding import (
    KV_CODES,
    WEIGHT_CODES,
    CBuffer,
    CMatrix,
    COp,
    CSpan,
    CStep,
    ForwardStatus,
    OpKind,
    library,
)
from laneway_engine.kernels.packing import pack_rows
from laneway_engine.sampling.logits import softmax
from tests.support import oracle, tiny

WEIGHT_TYPES = ["q8", "q4", "bf16"]


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def buffer(array):
    return CBuffer(array.ctypes.data, array.shape[1], array.strides[0] // 4)


def run(family, op, rows, *, position=0, pages=None, tokens=None, threads=2):
    span = CSpan(None if pages is None else pages.ctypes.data, position, rows, rows)
    step = CStep(ctypes.pointer(span), None if tokens is None else tokens.ctypes.data, 1, threads)
    runner = library().lw_runner_create(family.address, threads)
    assert library().lw_forward(runner, op, 1, step) == ForwardStatus.DONE
    library().lw_runner_destroy(runner)


class Matrix:
    def __init__(self, weights, weight_type, gains=None, bias=None):
        gains = (
            np.ones(weights.shape[1], np.float32)
            if gains is None or weight_type == "bf16"
            else gains
        )
        self.packed = pack_rows(weights, weight_type)
        self.values = oracle.unpack(self.packed, *weights.shape, weight_type) * gains
        self._arrays = [*self.packed, gains, bias]
        addresses = [None if array is None else array.ctypes.data for array in self._arrays]
        self.c = CMatrix(WEIGHT_CODES[weight_type], *weights.shape, *addresses)

    def times(self, family, x, add_to=None):
        out = (
            np.full((len(x), len(self.values)), np.nan, np.float32)
            if add_to is None
            else add_to.copy()
        )
        run(
            family,
            COp(OpKind.MATMUL, buffer(out), buffer(x), self.c, accumulate=add_to is not None),
            len(x),
        )
        return out


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(("weight_type", "most"), [("q8", 0.0065), ("q4", 0.083), ("bf16", 0.002)])
def test_packing_keeps_the_weights(rng, weight_type, most):
    weights = normal(rng, 64, 256) * np.float32(0.02)
    weights[3] = 0
    values = Matrix(weights, weight_type).values
    assert relative_error(values, weights) < most
    assert not values[3].any()


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 7, 13, 27])
def test_matmul_with_gains_bias_and_accumulation(family, rng, weight_type, tokens):
    bias, x, before = normal(rng, 96), normal(rng, tokens, 160), normal(rng, tokens, 96)
    matrix = Matrix(
        normal(rng, 96, 160), weight_type, rng.uniform(0.5, 2, 160).astype(np.float32), bias
    )
    wanted = x @ matrix.values.T + bias
    most = 1e-6 if weight_type == "bf16" else 0.012  # from rounding the inputs to 8 bits
    for row, wanted_row in zip(matrix.times(family, x), wanted, strict=True):
        assert relative_error(row, wanted_row) < most
    assert relative_error(matrix.times(family, x, add_to=before), wanted + before) < most


@pytest.mark.parametrize("weight_type", ["q8", "q4"])
def test_integer_sums_never_overflow(family, rng, weight_type):
    """The worst case for a sum is an input that is parallel to the weights."""
    patterns = [np.resize(p, 32) for p in ([1], [1, -1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 0])]
    patterns += [np.arange(32) < width for width in (1, 2, 3, 4, 6, 10, 16)]
    patterns += [rng.choice([-1, 0, 1], 32) * rng.uniform(0.8, 1, 32) for _ in range(20)]
    rows = np.array(patterns, np.float32)
    x = np.concatenate([rows, -rows])
    matrix = Matrix(x, weight_type)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix.values, axis=1))
    assert (abs(matrix.times(family, x) - x @ matrix.values.T) / sizes).max() < 0.015


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_inputs_of_any_size_keep_their_precision(family, rng, weight_type):
    matrix = Matrix(normal(rng, 32, 64), weight_type)
    x = normal(rng, 1, 64) * np.array([[0], [1e-12], [1], [1e12]], np.float32)
    out = matrix.times(family, x)
    assert not out[0].any()
    for row, wanted in zip(out[1:], x[1:] @ matrix.values.T, strict=True):
        assert relative_error(row, wanted) < 0.012


@pytest.mark.parametrize("weight_type", ["q8", "q4"])
@pytest.mark.parametrize("outlier", [10, 1e3, 1e4])
def test_an_outlier_leaves_the_other_blocks_their_precision(family, rng, weight_type, outlier):
    """Real models have inputs thousands of times the rest, in columns whose weights are tiny."""
    weights, x = normal(rng, 32, 256), normal(rng, 3, 256)
    weights[:, :32], x[:, 5] = 0, outlier
    matrix = Matrix(weights, weight_type)
    assert relative_error(matrix.times(family, x), x @ matrix.values.T) < 0.012


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_embedding_reads_rows_back(family, rng, weight_type):
    table = Matrix(normal(rng, 64, 96), weight_type, rng.uniform(0.5, 2, 96).astype(np.float32))
    tokens, out = np.array([0, 17, 63, 17, 31], np.int32), np.empty((5, 96), np.float32)
    run(family, COp(OpKind.EMBED, buffer(out), weights=table.c, scalar=3), 5, tokens=tokens)
    np.testing.assert_allclose(out, 3 * table.values[tokens], rtol=1e-6)


@pytest.mark.parametrize(("pieces", "accumulate"), [(1, False), (1, True), (3, False)])
def test_norm(family, rng, pieces, accumulate):
    x, weight, out = normal(rng, 9, 96) * 50, normal(rng, 96 // pieces), normal(rng, 9, 96)
    x[0] *= 1e-5  # where epsilon matters
    wanted = oracle.norm(x.reshape(9, pieces, -1), weight, 1e-5).reshape(9, 96) + out * accumulate
    op = COp(OpKind.NORM, buffer(out), buffer(x), vector=weight.ctypes.data, scalar=1e-5)
    op.heads, op.head_dim, op.accumulate = pieces, len(weight), accumulate
    run(family, op, 9)
    np.testing.assert_allclose(out, wanted, rtol=1e-5, atol=1e-6 * accumulate)


@pytest.mark.parametrize(
    ("kind", "wanted", "rtol"),
    [(OpKind.SILU, oracle.gated_silu, 2e-6), (OpKind.GELU, oracle.gated_gelu, 1e-5)],
)
def test_gates(family, rng, kind, wanted, rtol):
    x, out = normal(rng, 5, 128) * 4, np.empty((5, 64), np.float32)
    x[0, :6] = [0, 200, -200, 1e30, -1e30, -59]
    run(family, COp(kind, buffer(out), buffer(x)), 5)
    np.testing.assert_allclose(out, wanted(x[:, :64], x[:, 64:]), rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("dim", [16, 80])
def test_rope_turns_queries_and_keys_and_leaves_values(family, rng, dim):
    frequencies = (10000 ** -np.linspace(0, 1, dim // 2)).astype(np.float32)
    angles, qkv = np.empty((6, dim), np.float32), normal(rng, 6, 4 * dim)
    wanted = qkv.reshape(6, 4, dim).astype(np.float64)
    wanted[:, :3] = oracle.rope(wanted[:, :3], np.arange(8000, 8006), frequencies)
    run(
        family,
        COp(OpKind.ANGLES, buffer(angles), vector=frequencies.ctypes.data, scalar=1),
        6,
        position=8000,
    )
    run(family, COp(OpKind.ROPE, buffer(qkv), buffer(angles), heads=2, kv_heads=1, head_dim=dim), 6)
    np.testing.assert_allclose(qkv, wanted.reshape(6, -1), atol=1e-6)


@pytest.mark.parametrize("kv_type", KV_CODES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [
        (3, 1, 64, 0),
        (2, 2, 16, 0),
        (4, 1, 48, 0),
        (5, 1, 32, 0),
        (7, 1, 128, 0),
        (2, 1, 256, 0),
        (1, 1, 16, 1),
        (2, 1, 48, 21),
        (3, 1, 32, 270),
    ],
)
def test_attention_over_scattered_pages_full_of_stale_values(
    family, rng, kv_type, heads, kv_heads, dim, window
):
    length = 290
    qkv = normal(rng, length, (heads + 2 * kv_heads) * dim) * np.float32(1.5)
    qkv[:, -1] *= 1e-5  # subnormal as f16
    kv = np.full((kv_heads, 12, 2 * 32 * dim * 4), 0xFF, np.uint8)  # NaN in every type
    pages, out = rng.permutation(12).astype(np.int32), np.empty((length, heads * dim), np.float32)
    for start, stop in [(0, 1), (1, 3), (3, 253), (253, 259), (259, 260), (260, length)]:
        op = COp(OpKind.ATTENTION, buffer(out[start:]), buffer(qkv[start:]), scalar=dim**-0.5)
        op.heads, op.kv_heads, op.head_dim, op.window = heads, kv_heads, dim, window
        op.kv_type, op.pool_pages, op.kv = KV_CODES[kv_type], 12, kv.ctypes.data
        run(family, op, stop - start, position=start, pages=pages)
    q, k, v = np.split(qkv.reshape(length, -1, dim), [heads, heads + kv_heads], axis=1)
    wanted = oracle.attention(q, k, v, kv_type, window)
    np.testing.assert_allclose(out, wanted, atol=2e-5)
    np.testing.assert_allclose(out[:, -1], wanted[:, -1], atol=2e-10)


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
