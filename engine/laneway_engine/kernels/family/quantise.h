/* These kernels round a matrix product's inputs to 8 bits, in blocks. */
#pragma once

#include "vector.h"

enum { BLOCK_VECTORS = BLOCK / LANES };

/* Loads one block of a token's inputs, each multiplied by its column's gain. */
INLINE void load_inputs(vf x[BLOCK_VECTORS], const product *p, int token, int block) {
    const float *in = p->in + token * p->in_stride + block * BLOCK;
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) x[i] =
        vf_load(in + i * LANES) * vf_load(p->weights->gains + block * BLOCK + i * LANES);
}

/* Returns the size of one quantisation step for a block of inputs. If `bounded`, the step is also
 * large enough that sums in 16-bit halves cannot overflow. */
INLINE float choose_step_size(const vf x[BLOCK_VECTORS], bool bounded) {
    vf peak = {0}, squares = {0};
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
        peak = vf_max(peak, vf_abs(x[i]));
        if (bounded) { /* vpmaddubsw saturates if two neighbours add up to more than 128 */
            peak = vf_max(peak, vf_abs(x[i] + SWAP(x[i], 1)));
            squares = vf_fma(x[i], x[i], squares);
        }
    }
    float step = vf_max_lane(peak) * (1.0f / 127);
    if (!bounded)
        return step;
    FOLD_TO_FOUR(squares, ADD);
    squares += SWAP(squares, 1);
    /* Rounding 16 values adds at most 2 to their norm. */
    float least = sqrtf(vf_max(squares, SWAP(squares, 2))[0]) * (1.0f / (INPUT_NORM_LIMIT - 2));
    return step > least ? step : least;
}

INLINE float reciprocal_or_zero(float x) { return x > 1e-18f ? 1 / x : 0; }

/* Rounds a block of inputs to multiples of `step`, and stores the initial sum that cancels the
 * weights' `offset`. */
INLINE void round_block(input_block *out, const vf x[BLOCK_VECTORS], float step, int offset) {
    const float inverse = reciprocal_or_zero(step);
    vi rounded[BLOCK_VECTORS], sum = {0};
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) sum += rounded[i] = vf_round(x[i] * inverse);
    store_block_i8(out->values, rounded);
    FOLD_TO_FOUR(sum, ADD);
    const vu start = (vu)(sum + SWAP(sum, 1)) * (uint32_t)-offset;
    out->start =
        (int32_t)(SUMS_IN_HALVES ? (start[0] & 0xffff) | start[2] << 16 : start[0] + start[2]);
}

/* Rounds all of a token's blocks, for a kernel family that sums in halves. Each block's step is
 * first rounded up to a multiple of the token's unit, which is chosen so that the `coarsest` step
 * fits 16 bits. */
INLINE void round_in_units(input_block *out, const product *p, int token, float coarsest,
                           int offset) {
    const float unit = p->units[token] = coarsest / (INT16_MAX - 1),
                per_unit = reciprocal_or_zero(coarsest) * (INT16_MAX - 1);
    for (int b = 0; b < p->weights->columns / BLOCK; b++, out += TILE_TOKENS) {
        const int32_t units = vf_round(vf_splat(out->step * per_unit + 0.5f))[0] & INT16_MAX;
        vf x[BLOCK_VECTORS];
        load_inputs(x, p, token, b);
        round_block(out, x, (float)units * unit, offset);
        out->units_twice = units | units << 16;
    }
}

/* Does the work of `quantise`, for a weight type that is known at compile time. */
INLINE void quantise_blocks(const product *p, int token, const int type) {
    const int offset = type == WEIGHTS_Q8 ? Q8_OFFSET : 8, blocks = p->weights->columns / BLOCK;
    input_block *const first =
        p->quantised + (size_t)(token - token % TILE_TOKENS) * blocks + token % TILE_TOKENS;
    float coarsest = 0;
    for (int b = 0; b < blocks; b++) {
        input_block *out = first + b * TILE_TOKENS;
        vf x[BLOCK_VECTORS];
        load_inputs(x, p, token, b);
        out->step = choose_step_size(x, SUMS_IN_HALVES && type == WEIGHTS_Q8);
        if (SUMS_IN_HALVES)
            coarsest = MAX(coarsest, out->step);
        else
            round_block(out, x, out->step, offset);
    }
    if (SUMS_IN_HALVES)
        round_in_units(first, p, token, coarsest, offset);
}

/* Rounds one token's inputs to 8 bits, into the product's `quantised` blocks. */
static void quantise(const product *p, int token) {
    if (p->weights->type == WEIGHTS_Q8)
        quantise_blocks(p, token, WEIGHTS_Q8);
    else
        quantise_blocks(p, token, WEIGHTS_Q4);
}
