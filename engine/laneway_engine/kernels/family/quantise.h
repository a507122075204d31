/* These kernels round a matrix product's inputs to 8 bits, in blocks. */
#pragma once

#include "sums.h"

enum { BLOCK_VECTORS = BLOCK / LANES };
#ifndef SR
#define SR 32
#endif
enum { MAX_SHIFT = 3, SPLIT_RATIO = SR };
_Static_assert(BLOCK * 127 << MAX_SHIFT <= INT16_MAX, "a block's sum of inputs must fit 16 bits");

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

INLINE float reciprocal_or_zero(float x) { return x > 1e-18f ? 1 / x : 0; }

/* Returns the chunk of a product's quantised inputs that holds one block of a token. */
INLINE input_chunk *find_chunk(const product *p, int token, int block) {
    return p->quantised + (size_t)block / CHUNK_BLOCKS * p->tokens + token;
}

/* Rounds block `b` of a chunk to multiples of `step`, and stores the start and the sum of each of
 * its groups. One level adds `worth` to a sum. */
INLINE void round_block(input_chunk *out, int b, const vf x[BLOCK_VECTORS], float step, float worth,
                        const weight_format f, const int groups) {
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
        const uint32_t low = (uint32_t)(sum[0] * -byte_offset(f)),
                       high = (uint32_t)(sum[2] * -byte_offset(f));
        out->starts[b * groups + g] =
            (int32_t)(sums_in_halves(f) ? (low & 0xffff) | high << 16 : low + high);
        const float negated_sum = (float)-(sum[0] + sum[2]) * worth;
        if (scales_in_integers(f))
            out->negated_sum_halves[b * groups + g] = (int16_t)negated_sum;
        else
            out->negated_sums[b * groups + g] = negated_sum;
    }
}

/* Rounds all of a token's blocks, for sums in halves. Each block's step is first rounded up to a
 * multiple of the token's unit, which is chosen so that the `coarsest` step fits 16 bits. */
INLINE void round_in_units(const product *p, int token, float coarsest, const weight_format f,
                           const int groups) {
    const float unit = p->units[token] = coarsest / (INT16_MAX - 1),
                per_unit = reciprocal_or_zero(coarsest) * (INT16_MAX - 1);
    for (int block = 0; block < p->weights->columns / BLOCK; block++) {
        input_chunk *out = find_chunk(p, token, block);
        const int b = block % CHUNK_BLOCKS;
        const int32_t units = vf_round(vf_splat(out->steps[b] * per_unit + 0.5f))[0] & INT16_MAX;
        vf x[BLOCK_VECTORS];
        load_inputs(x, p, token, block);
        round_block(out, b, x, (float)units * unit, (float)units, f, groups);
        out->units_twice[b] = units | units << 16;
    }
}

/* Rounds those blocks of a token's chunk whose `steps` are not zero, to powers of two times one
 * chunk step. The others become zeros. */
INLINE void round_with_shifts(input_chunk *out, const product *p, int token, int first, int blocks,
                              const float *steps, const weight_format f, const int groups) {
    float coarsest = 0;
    for (int b = 0; b < blocks; b++)
        coarsest = MAX(coarsest, steps[b]);
    const float finest = out->chunk_step = coarsest / (1 << MAX_SHIFT);
    memset(out->negated_sum_halves, 0, sizeof out->negated_sum_halves);
    for (int b = 0; b < blocks; b++) {
        int shift = 0;
        UNROLL for (int i = 0; i < MAX_SHIFT; i++) shift += steps[b] > finest * (float)(1 << i);
        const float worth = (float)(1 << shift);
        vf x[BLOCK_VECTORS];
        load_inputs(x, p, token, first + b);
        round_block(out, b, x, steps[b] > 0 ? finest * worth : 0, worth, f, groups);
        out->shifts[b] = shift;
    }
}

/* Rounds all of a token's blocks, for scales in integers. A block whose step is less than its
 * chunk's coarsest by more than SPLIT_RATIO goes to the second input chunk. */
INLINE void round_in_chunks(const product *p, int token, const weight_format f, const int groups) {
    for (int column = 0; column < p->weights->columns; column += CHUNK) {
        const int first = column / BLOCK, blocks = chunk_blocks(p->weights->columns, column);
        input_chunk *out = find_chunk(p, token, first);
        float large[CHUNK_BLOCKS], small[CHUNK_BLOCKS], coarsest = 0;
        for (int b = 0; b < blocks; b++)
            coarsest = MAX(coarsest, out->steps[b]);
        out->has_second = false;
        for (int b = 0; b < blocks; b++) {
            small[b] = out->steps[b] * SPLIT_RATIO < coarsest ? out->steps[b] : 0;
            large[b] = out->steps[b] - small[b];
            out->has_second |= small[b] > 0;
        }
        for (int i = 0; i <= out->has_second; i++)
            round_with_shifts(i ? p->second + (out - p->quantised) : out, p, token, first, blocks,
                              i ? small : large, f, groups);
    }
}

/* Does the work of `quantise`, for weights that have `groups` groups in a block. */
INLINE void quantise_blocks(const product *p, int token, const bool bounded, const int groups) {
    const weight_format f = FORMATS[p->weights->type];
    float coarsest = 0;
    for (int block = 0; block < p->weights->columns / BLOCK; block++) {
        input_chunk *out = find_chunk(p, token, block);
        vf x[BLOCK_VECTORS];
        load_inputs(x, p, token, block);
        const float step = out->steps[block % CHUNK_BLOCKS] = choose_step_size(x, bounded);
        if (sums_in_halves(f))
            coarsest = MAX(coarsest, step);
        else
            round_block(out, block % CHUNK_BLOCKS, x, step, step, f, groups);
    }
    if (scales_in_integers(f))
        round_in_chunks(p, token, f, groups);
    else if (sums_in_halves(f))
        round_in_units(p, token, coarsest, f, groups);
}

/* Rounds one token's inputs to 8 bits, into the product's `quantised` chunks. */
static void quantise(const product *p, int token) {
    const weight_format f = FORMATS[p->weights->type];
    if (f.group < BLOCK)
        quantise_blocks(p, token, false, 2);
    else if (SUMS_IN_HALVES && fills_bytes(f))
        quantise_blocks(p, token, true, 1);
    else
        quantise_blocks(p, token, false, 1);
}
