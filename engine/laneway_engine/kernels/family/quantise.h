/* These kernels round a token's inputs to 8 bits, in the form that its weights' type needs. */
#pragma once

#include "input_chunks.h"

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
        round_block(out, b, x, (float)units * unit, units, f, groups);
        out->multiples[b] = units | units << 16;
    }
}

/* Rounds what the rounding of a token's blocks left over, into its second chunks. */
INLINE void round_remainders(const product *p, int token, const bool bounded, const int groups) {
    const weight_format f = FORMATS[p->weights->type];
    const float unit = p->units[token];
    for (int block = 0; block < p->weights->columns / BLOCK; block++) {
        const input_chunk *first = find_chunk(p, token, block);
        input_chunk *out = p->second + (first - p->quantised);
        const int b = block % CHUNK_BLOCKS;
        const float step =
            sums_in_halves(f) ? (float)(first->multiples[b] & INT16_MAX) * unit : first->steps[b];
        vf x[BLOCK_VECTORS];
        load_inputs(x, p, token, block);
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) x[i] -=
            vf_from_ints(vf_round(x[i] * reciprocal_or_zero(step))) * step;
        const float finer = out->steps[b] = choose_step_size(x, bounded);
        const int32_t units =
            sums_in_halves(f) ? vf_round(vf_splat(finer * reciprocal_or_zero(unit) + 0.5f))[0] : 0;
        round_block(out, b, x, sums_in_halves(f) ? (float)units * unit : finer, units, f, groups);
        if (sums_in_halves(f))
            out->multiples[b] = units | units << 16;
    }
}

/* Does the work of `quantise`, for weights that have `groups` groups in a block. */
INLINE void quantise_blocks(const product *p, int token, bool refine, const bool bounded,
                            const int groups) {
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
            round_block(out, block % CHUNK_BLOCKS, x, step, 0, f, groups);
    }
    if (sums_in_halves(f))
        round_in_units(p, token, coarsest, f, groups);
    if (refine)
        round_remainders(p, token, bounded, groups);
    for (int block = 0; p->refines && block < p->weights->columns / BLOCK; block += CHUNK_BLOCKS)
        p->has_second[find_chunk(p, token, block) - p->quantised] = refine;
}

/* Makes all of a token's quantised inputs zeros. */
INLINE void clear_inputs(const product *p, int token) {
    for (int block = 0; block < p->weights->columns / BLOCK; block += CHUNK_BLOCKS) {
        input_chunk *out = find_chunk(p, token, block);
        memset(out, 0, sizeof *out);
        p->has_second[out - p->quantised] = false;
    }
}

/* Returns whether none of a token's inputs is NaN or infinite. */
INLINE bool has_finite_inputs(const product *p, int token) {
    vi finite = vi_splat(-1);
    for (int i = 0; i < p->weights->columns; i += LANES)
        finite &= vf_abs(vf_load(p->in + token * p->in_stride + i)) < INFINITY;
    return vf_sum_lanes(vf_from_ints(finite)) == -LANES;
}

/* Rounds one token's inputs to 8 bits, into the product's `quantised` chunks. If one of them is not
 * finite, all the token's outputs are NaN. `refine` rounds them twice, except for scales in
 * integers. */
static void quantise(const product *p, int token, bool refine) {
    const weight_format f = FORMATS[p->weights->type];
    p->units[token] = has_finite_inputs(p, token) ? 1 : NAN;
    if (isnan(p->units[token]))
        clear_inputs(p, token);
    else if (scales_in_integers(f) && f.group < BLOCK)
        quantise_chunks(p, token, 2);
    else if (scales_in_integers(f))
        quantise_chunks(p, token, 1);
    else if (f.group < BLOCK)
        quantise_blocks(p, token, refine, false, 2);
    else if (SUMS_IN_HALVES && fills_bytes(f))
        quantise_blocks(p, token, refine, true, 1);
    else
        quantise_blocks(p, token, refine, false, 1);
}
