/* These kernels round one block of a matrix product's inputs to 8 bits. */
#pragma once

#include "sums.h"

enum { BLOCK_VECTORS = BLOCK / LANES };

/* Loads one block of a token's inputs, each multiplied by any gain of its column. */
INLINE void load_inputs(vf x[BLOCK_VECTORS], const product *p, int token, int block) {
    const float *in = p->in + token * p->in_stride + block * BLOCK;
    const float *gains = p->weights->gains;
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
        x[i] = vf_load(in + i * LANES);
        if (gains)
            x[i] *= vf_load(gains + block * BLOCK + i * LANES);
    }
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

/* Returns 1 / x, or 0 if x is so small that the inputs which it measures may count as zeros. */
INLINE float reciprocal_or_zero(float x) { return x > 1e-18f ? 1 / x : 0; }

/* Returns the chunk of a product's quantised inputs that holds one block of a token. */
INLINE input_chunk *find_chunk(const product *p, int token, int block) {
    return p->quantised + (size_t)block / CHUNK_BLOCKS * p->tokens + token;
}

/* Rounds block `b` of a chunk to multiples of `step`, and stores the start and the sum of each of
 * its groups. A sum is multiplied by `sum_factor`, or by `step` if that is 0. */
INLINE void round_block(input_chunk *out, int b, const vf x[BLOCK_VECTORS], float step,
                        int sum_factor, const weight_format f, const int groups) {
    const float inverse = reciprocal_or_zero(step);
    vi rounded[BLOCK_VECTORS];
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) rounded[i] = vf_round(x[i] * inverse);
    store_block_i8((int8_t *)(out->quads + b * BLOCK_QUADS), rounded);
    UNROLL for (int g = 0; g < groups; g++) {
        vi sum = {0};
        UNROLL for (int i = 0; i < BLOCK_VECTORS / groups; i++) sum +=
            rounded[g * BLOCK_VECTORS / groups + i];
        FOLD_TO_FOUR(sum, ADD);
        sum += SWAP(sum, 1);
        /* Lanes 0 and 2 now hold the sums of the inputs of the two halves. */
        const uint32_t low = (uint32_t)(sum[0] * -byte_offset(f)),
                       high = (uint32_t)(sum[2] * -byte_offset(f));
        out->starts[b * groups + g] =
            (int32_t)(sums_in_halves(f) ? (low & 0xffff) | high << 16 : low + high);
        if (scales_in_integers(f))
            out->negated_sum_halves[b * groups + g] = (int16_t)(-(sum[0] + sum[2]) * sum_factor);
        else
            out->negated_sums[b * groups + g] =
                (float)-(sum[0] + sum[2]) * (sum_factor ? (float)sum_factor : step);
    }
}
