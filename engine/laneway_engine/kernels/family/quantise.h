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
            round_block(out, block % CHUNK_BLOCKS, x, step, 0, f, groups);
    }
    if (sums_in_halves(f))
        round_in_units(p, token, coarsest, f, groups);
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
 * finite, all the token's outputs are NaN. */
static void quantise(const product *p, int token) {
    const weight_format f = FORMATS[p->weights->type];
    p->units[token] = has_finite_inputs(p, token) ? 1 : NAN;
    if (isnan(p->units[token]))
        clear_inputs(p, token);
    else if (scales_in_integers(f) && f.group < BLOCK)
        quantise_chunks(p, token, 2);
    else if (scales_in_integers(f))
        quantise_chunks(p, token, 1);
    else if (f.group < BLOCK)
        quantise_blocks(p, token, false, 2);
    else if (SUMS_IN_HALVES && fills_bytes(f))
        quantise_blocks(p, token, true, 1);
    else
        quantise_blocks(p, token, false, 1);
}
