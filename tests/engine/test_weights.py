"""Every type of weights is packed, read back and multiplied, against gguf's and NumPy's values."""

import numpy as np
import pytest

from laneway_engine.kernels.binding import CMatrix, KernelFamily, OpKind, packed_bytes
from laneway_engine.kernels.packing import pack_floats, repack_blocks
from laneway_engine.kernels.types import FLOAT_TYPES, QUANTISED_TYPES, WEIGHT_CODES
from tests.support.blocks import dequantise, random_blocks, with_scales
from tests.support.kernels import buffer, normal, operation, relative_error, run

NARROW_TYPES = [name for name in QUANTISED_TYPES if name != "Q8_0"]


@pytest.fixture
def rng():
    return np.random.default_rng(7)


class Matrix:
    def __init__(self, panels, shape, packed_type, gains=None, bias=None):
        self._arrays, self._shape = [panels, gains, bias], shape
        addresses = [None if array is None else array.ctypes.data for array in self._arrays]
        self.c = CMatrix(WEIGHT_CODES[packed_type], *shape, *addresses)
        self.values = self.look_up(np.arange(shape[0]))

    @classmethod
    def of_floats(cls, weights, packed_type, **extras):
        return cls(pack_floats(weights, packed_type), weights.shape, packed_type, **extras)

    @classmethod
    def of_blocks(cls, blocks, packed_type, **extras):
        size = QUANTISED_TYPES[packed_type]
        shape = (len(blocks), blocks.shape[1] // size.bytes * size.weights)
        return cls(repack_blocks(blocks, packed_type), shape, packed_type, **extras)

    @classmethod
    def random(cls, rng, packed_type, rows, **extras):
        """With a last chunk that is short, if the type allows that."""
        if packed_type in FLOAT_TYPES or packed_type.endswith("_K"):
            return cls.of_floats(normal(rng, rows, 352), packed_type, **extras)
        columns = 512 if packed_type == "IQ4_XS" else 352
        return cls.of_blocks(random_blocks(rng, packed_type, rows, columns), packed_type, **extras)

    def look_up(self, tokens, scale=1):
        out = np.empty((len(tokens), self._shape[1]), np.float32)
        op = operation(OpKind.EMBED, buffer(out), weights=self.c, scale=scale)
        run(KernelFamily("portable"), op, len(tokens), tokens=np.array(tokens, np.int32))
        return out

    def times(self, family, x, add_to=None):
        out = np.full((len(x), self._shape[0]), np.nan, np.float32)
        if add_to is not None:
            out[:] = add_to
        op = operation(
            OpKind.MATMUL, buffer(out), buffer(x), weights=self.c, accumulate=add_to is not None
        )
        run(family, op, len(x))
        return out


@pytest.mark.parametrize(
    ("packed_type", "most"),
    [
        ("F32", 1e-30),
        ("F16", 0.00025),
        ("BF16", 0.002),
        ("Q8_0", 0.0065),
        ("Q6_K", 0.0175),
        ("Q5_K", 0.036),
        ("Q4_K", 0.072),
    ],
)
def test_rounding_keeps_the_weights(rng, packed_type, most):
    weights = normal(rng, 64, 352) * np.float32(0.02)
    weights[3] = 0
    values = Matrix.of_floats(weights, packed_type).values
    assert relative_error(values, weights) < most
    assert not values[3].any()


@pytest.mark.parametrize("packed_type", ["Q8_0", "Q6_K", "Q5_K", "Q4_K"])
def test_rounding_keeps_blocks_that_are_constant_or_of_one_sign(rng, packed_type):
    weights = abs(normal(rng, 32, 256)) + 3
    weights[:8], weights[8:16] = 0.5, -weights[8:16]
    assert relative_error(Matrix.of_floats(weights, packed_type).values, weights) < 0.02


@pytest.mark.parametrize("packed_type", NARROW_TYPES)
def test_codes_of_six_bits_or_fewer_are_kept_exactly(rng, packed_type):
    blocks = random_blocks(rng, packed_type, 64, 768)
    values = Matrix.of_blocks(blocks, packed_type).values
    np.testing.assert_array_equal(values, dequantise(blocks, packed_type))


def test_q8_0_is_rounded_again_only_in_blocks_whose_sums_could_overflow(rng):
    blocks = random_blocks(rng, "Q8_0", 64, 32)
    blocks[:32, 2:] = rng.integers(-49, 50, (32, 32)).astype(np.int8).view(np.uint8)
    values, wanted = Matrix.of_blocks(blocks, "Q8_0").values, dequantise(blocks, "Q8_0")
    np.testing.assert_array_equal(values[:32], wanted[:32])
    assert 0 < relative_error(values[32:], wanted[32:]) < 0.0065


@pytest.mark.parametrize("packed_type", ["Q4_K", "Q5_K", "Q6_K", "Q8_0"])
def test_packing_adds_under_three_percent_to_the_usual_types(packed_type):
    size = QUANTISED_TYPES[packed_type]
    assert packed_bytes(64, 2048, packed_type) < 1.03 * 64 * 2048 / size.weights * size.bytes


@pytest.mark.parametrize("packed_type", QUANTISED_TYPES)
def test_any_bytes_are_repacked_as_they_are_or_refused_for_their_scales(rng, packed_type):
    size, refusals = QUANTISED_TYPES[packed_type], 0
    for _ in range(150):
        blocks = rng.integers(0, 256, (1, 256 // size.weights * size.bytes), np.uint8)
        blocks[0, rng.random(blocks.size) < 0.05] = 0xFF
        with np.errstate(all="ignore"):
            wanted = dequantise(blocks, packed_type)[0]
        try:
            panels = repack_blocks(blocks, packed_type)
        except ValueError:
            refusals += 1
            assert not np.isfinite(wanted).all()
            continue
        values = Matrix(panels, (1, 256), packed_type).values[0]
        if packed_type == "Q8_0":
            fits = abs(wanted).reshape(8, 32).max(axis=1).repeat(32) < 1e6  # in an f16 scale
            assert relative_error(values[fits], wanted[fits]) < 0.01
        else:  # MXFP4's least exponent, 2^-128, is taken as zero
            np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-37)
    assert 0 < refusals < 150


def test_rows_that_are_not_whole_blocks_are_refused():
    with pytest.raises(ValueError, match="not whole blocks of Q4_K"):
        repack_blocks(np.zeros((1, 145), np.uint8), "Q4_K")
    with pytest.raises(ValueError, match="cannot be rounded to Q8_0"):
        pack_floats(np.zeros((1, 33), np.float32), "Q8_0")
    with pytest.raises(ValueError, match="cannot be rounded to Q2_K"):
        pack_floats(np.zeros((1, 288), np.float32), "Q2_K")


@pytest.mark.parametrize("packed_type", ["Q8_0", "Q4_K"])
def test_embedding_reads_rows_back_with_their_gains(rng, packed_type):
    weights, gains = normal(rng, 64, 96), rng.uniform(0.5, 2, 96).astype(np.float32)
    plain = Matrix.of_floats(weights, packed_type).values
    tokens = [0, 17, 63, 17, 31]
    rows = Matrix.of_floats(weights, packed_type, gains=gains).look_up(tokens, scale=3)
    np.testing.assert_allclose(rows, 3 * gains * plain[tokens], rtol=1e-6)


@pytest.mark.parametrize("packed_type", WEIGHT_CODES)
def test_matmul_with_gains_bias_and_accumulation(family, rng, packed_type):
    is_float = packed_type in FLOAT_TYPES
    gains = None if is_float else rng.uniform(0.5, 2, 512).astype(np.float32)
    bias, before = normal(rng, 96), normal(rng, 13, 96)
    matrix = Matrix.random(rng, packed_type, 96, gains=gains, bias=bias)
    x = normal(rng, 13, matrix.c.columns)
    wanted = x.astype(np.float64) @ matrix.values.T + bias
    most = 1e-6 if is_float else 0.012  # from rounding the inputs to 8 bits
    for row, wanted_row in zip(matrix.times(family, x), wanted, strict=True):
        assert relative_error(row, wanted_row) < most
    assert relative_error(matrix.times(family, x, add_to=before), wanted + before) < most


@pytest.mark.parametrize("packed_type", WEIGHT_CODES)
def test_a_product_has_the_same_bits_in_a_batch_of_any_size(family, rng, packed_type):
    matrix = Matrix.random(rng, packed_type, 32)
    x = normal(rng, 391, matrix.c.columns)  # more than one pass over the weights
    x[::3, 40] = 1e4
    together = matrix.times(family, x)
    for tokens in [*range(1, 8), 13, 25, 37]:
        np.testing.assert_array_equal(matrix.times(family, x[-tokens:]), together[-tokens:])
        np.testing.assert_array_equal(matrix.times(family, x[:tokens]), together[:tokens])


def assert_no_sum_overflows(family, matrix, x, most=0.015):
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix.values, axis=1))
    in_small_batches = [matrix.times(family, few) for few in np.split(x, len(x) // 8)]
    for out in (matrix.times(family, x), np.concatenate(in_small_batches)):
        assert (abs(out - x @ matrix.values.T) <= most * sizes).all()


@pytest.mark.parametrize("packed_type", ["Q8_0", "Q6_K", "Q5_K", "Q4_K"])
def test_integer_sums_of_rounded_weights_never_overflow(family, rng, packed_type):
    """The worst case for a sum is an input that is parallel to the weights."""
    patterns = [np.resize(p, 32) for p in ([1], [1, -1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 0])]
    patterns += [np.arange(32) < width for width in (1, 2, 3, 4, 6, 10, 16)]
    patterns += [rng.choice([-1, 0, 1], 32) * rng.uniform(0.8, 1, 32) for _ in range(20)]
    rows = np.array(patterns, np.float32)
    x = np.concatenate([rows, -rows])
    assert_no_sum_overflows(family, Matrix.of_floats(x, packed_type), x)


@pytest.mark.parametrize("packed_type", QUANTISED_TYPES)
def test_integer_sums_of_a_files_extreme_codes_never_overflow(family, rng, packed_type):
    blocks = random_blocks(rng, packed_type, 32, 256)
    blocks[:8] = np.array([[0], [0xFF], [0x77], [0x7F], [0x80], [0x0F], [0xF0], [0x81]])
    blocks[8:20] = rng.choice(np.uint8([0, 0xFF]), blocks[8:20].shape)
    matrix = Matrix.of_blocks(with_scales(blocks, packed_type, 1.0), packed_type)
    signs = np.where(matrix.values < 0, np.float32(-1), np.float32(1))
    assert_no_sum_overflows(family, matrix, np.concatenate([signs, -signs, matrix.values]), 0.02)


@pytest.mark.parametrize("packed_type", WEIGHT_CODES)
def test_inputs_of_any_size_keep_their_precision(family, rng, packed_type):
    matrix = Matrix.random(rng, packed_type, 32)
    x = normal(rng, 1, matrix.c.columns) * np.array([[0], [1e-12], [1], [1e12]], np.float32)
    out = matrix.times(family, x)
    assert not out[0].any()
    for row, wanted in zip(out[1:], x[1:] @ matrix.values.T, strict=True):
        assert relative_error(row, wanted) < 0.012


@pytest.mark.parametrize("packed_type", ["Q8_0", "Q6_K", "Q4_K"])
@pytest.mark.parametrize("outlier", [10, 1e3, 1e4])
def test_an_outlier_leaves_the_other_blocks_their_precision(family, rng, packed_type, outlier):
    """Real models have inputs thousands of times the rest, in columns whose weights are tiny."""
    weights, x = normal(rng, 32, 256), normal(rng, 3, 256)
    weights[:, :32], x[:, 5] = 0, outlier
    matrix = Matrix.of_floats(weights, packed_type)
    assert relative_error(matrix.times(family, x), x @ matrix.values.T) < 0.012


@pytest.mark.parametrize("packed_type", ["Q8_0", "Q6_K", "Q4_K"])
@pytest.mark.parametrize("outlier", [100, 300])
def test_a_lesser_outlier_costs_an_eighth_of_one_step_for_256(family, rng, packed_type, outlier):
    weights, x = normal(rng, 32, 256), normal(rng, 3, 256)
    weights[:, :32], x[:, 5] = 0, outlier
    matrix = Matrix.of_floats(weights, packed_type)
    of_one_step = outlier / 127 / np.sqrt(12)
    assert relative_error(matrix.times(family, x), x @ matrix.values.T) < 1.25 * of_one_step / 8


@pytest.mark.parametrize("packed_type", ["F16", "Q8_0", "Q4_0", "Q6_K", "Q4_K"])
@pytest.mark.parametrize("tokens", [2, 30])
def test_a_nan_input_reaches_all_its_tokens_outputs_and_no_others(family, rng, packed_type, tokens):
    matrix = Matrix.random(rng, packed_type, 32)
    x = normal(rng, tokens, matrix.c.columns)
    wanted = matrix.times(family, x)
    x[0, 300], wanted[0] = np.nan, np.nan
    np.testing.assert_array_equal(matrix.times(family, x), wanted)
