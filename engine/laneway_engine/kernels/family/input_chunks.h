/* These kernels round a token's inputs a chunk at a time, for scales in integers. */
#pragma once

#include "input_blocks.h"

enum {
    /* A block's step is at most 8 of its chunk's for groups of 32, and 16 for groups of 16. */
    MULTIPLE_TIMES_GROUP = 256,
    /* A block this much smaller than the largest goes to the second chunk. One that just stays has
     * only 8 or 16 levels, but a lower ratio sends many more tokens through a second pass. */
    SPLIT_RATIO = 128,
};
_Static_assert(MULTIPLE_TIMES_GROUP * 127 <= INT16_MAX, "a group's sum of inputs must fit 16 bits");

/* Returns the least step of a block for which no level exceeds 127, and no group's dot product can
 * exceed 16 bits, whatever its codes. */
INLINE float find_least_step(const vf x[BLOCK_VECTORS], const weight_format f, const int groups) {
    const float half_range = (float)((1 << f.bits) - 1) / 2,
                centre = fabsf(half_range - (float)f.offset);
    /* Rounding adds at most a half to each level. */
    const float room = INT16_MAX - 1 - (half_range + centre) * (float)f.group / 2;
    vf peaks = {0};
    float reach = 0;
    UNROLL for (int g = 0; g < groups; g++) {
        vf sizes = {0}, values = {0};
        UNROLL for (int i = 0; i < BLOCK_VECTORS / groups; i++) {
            const vf v = x[g * BLOCK_VECTORS / groups + i];
            peaks = vf_max(peaks, vf_abs(v));
            sizes += vf_abs(v);
            values += v;
        }
        vf both =
            vf_select((LANE_NUMBERS & 1) == 0, sizes + SWAP(sizes, 1), values + SWAP(values, 1));
        FOLD_TO_FOUR(both, ADD);
        both += SWAP(both, 2);
        reach = MAX(reach, both[0] * half_range + fabsf(both[1]) * centre);
    }
    return MAX(vf_max_lane(peaks) * (1.0f / 127), reach * (1 / room));
}

/* Rounds those blocks of a token's chunk whose `steps` are not zero, and makes the others zeros.
 * Each block's step is first rounded up to a multiple of one chunk step. */
INLINE void round_in_multiples(input_chunk *out, const product *p, int token, int first,
                               const float steps[CHUNK_BLOCKS], const int groups) {
    const weight_format f = FORMATS[p->weights->type];
    float coarsest = 0;
    UNROLL for (int b = 0; b < CHUNK_BLOCKS; b++) coarsest = MAX(coarsest, steps[b]);
    const int most = MULTIPLE_TIMES_GROUP * groups / BLOCK;
    const float finest = out->chunk_step = coarsest / (float)most,
                per_finest = reciprocal_or_zero(finest);
    for (int b = 0; b < CHUNK_BLOCKS; b++) {
        const int multiple = MIN(vf_round(vf_splat(steps[b] * per_finest + 0.5f))[0], most);
        vf x[BLOCK_VECTORS] = {{0}};
        if (multiple > 0)
            load_inputs(x, p, token, first + b);
        /* Without minimums, the sums serve as the starts of paired groups. */
        round_block(out, b, x, finest * (float)multiple, f.has_minimums ? multiple : f.offset, f,
                    groups);
        out->multiples[b] = multiple | multiple << 16;
    }
}

/* Interleaves the inputs of each pair of groups, as `unpack_paired_rows` does their weights. */
INLINE void pair_inputs(input_chunk *out, const int group_quads) {
    uint32_t *quads = (uint32_t *)out->quads;
    for (int first = 0; first < CHUNK / 4; first += 2 * group_quads)
        for (int i = first; i < first + group_quads; i++) {
            const uint32_t a = quads[i], b = quads[i + group_quads];
            quads[i] = LOW_HALVES(a, b);
            quads[i + group_quads] = HIGH_HALVES(a, b);
        }
    for (int b = 0; group_quads == BLOCK_QUADS && b < CHUNK_BLOCKS; b += 2)
        out->multiples[b] = LOW_HALVES(out->multiples[b], out->multiples[b + 1] & 0xffff);
}

/* Does the work of `quantise`, for weights that have `groups` groups in a block. */
INLINE void quantise_chunks(const product *p, int token, const int groups) {
    const weight_format f = FORMATS[p->weights->type];
    for (int column = 0; column < p->weights->columns; column += CHUNK) {
        const int first = column / BLOCK;
        float large[CHUNK_BLOCKS] = {0}, small[CHUNK_BLOCKS], coarsest = 0;
        for (int b = 0; b < chunk_blocks(p->weights->columns, column); b++) {
            vf x[BLOCK_VECTORS];
            load_inputs(x, p, token, first + b);
            large[b] = find_least_step(x, f, groups);
            coarsest = MAX(coarsest, large[b]);
        }
        input_chunk *out = find_chunk(p, token, first);
        bool has_second = false;
        for (int b = 0; b < CHUNK_BLOCKS; b++) {
            small[b] = large[b] * SPLIT_RATIO < coarsest ? large[b] : 0;
            large[b] -= small[b];
            has_second |= small[b] > 0;
        }
        p->has_second[out - p->quantised] = has_second;
        for (int i = 0; i <= has_second; i++)
            round_in_multiples(i ? p->second + (out - p->quantised) : out, p, token, first,
                               i ? small : large, groups);
        if (unpacks_first(f, p->tokens))
            pair_inputs(out, BLOCK_QUADS / groups);
    }
}
