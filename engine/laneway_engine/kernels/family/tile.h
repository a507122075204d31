/* These kernels multiply a tile: some rows of one chunk, by a few tokens' inputs.
 *
 * Each vector lane is one output row, so no sum crosses lanes, and every shape of tile gives the
 * same bits. */
#pragma once

#include "unpack.h"

enum { STRIP_VECTORS = STRIP / LANES };
#ifndef NEAR
#define NEAR 1024
#endif
enum { NEAR_BYTES = NEAR }; /* how far ahead to fetch weights that are used only once */

typedef enum {
    TILE_ONLY,     /* it is the only tile of its chunk, which it unpacks as it goes */
    TILE_PACKED,   /* it is one of several, and each unpacks its own rows */
    TILE_UNPACKED, /* it reads a chunk that was unpacked beforehand */
} tile_kind;

/* A tile's shape is known at compile time, so that its sums stay in registers. */
typedef struct {
    int type, tokens, vectors;
    tile_kind kind;
} tile_shape;

/* A tile holds the addresses of its weights, and of its first token's inputs and sums. */
typedef struct {
    packed_chunk packed;
    const unpacked_chunk *unpacked;
    const input_chunk *quantised;
    const float *in; /* for a float type */
    size_t in_stride;
    float *sums; /* [token][STRIP] */
} tile;

typedef vf tile_sums[TILE_TOKENS][STRIP_VECTORS];
typedef vi tile_integers[TILE_TOKENS][STRIP_VECTORS];

#define EACH_IN_TILE(t, v, s) \
    UNROLL for (int t = 0; t < s.tokens; t++) UNROLL for (int v = 0; v < s.vectors; v++)

/* In a chunk's only tile, prefetches the share of the weights that falls to one quad of a block. */
INLINE void prefetch_near(const tile *at, size_t block, int quad, const tile_shape s) {
    const int block_bytes = lay_out_chunk(FORMATS[s.type], CHUNK_BLOCKS).size / CHUNK_BLOCKS,
              lines = CEIL_DIV(block_bytes, 64);
    const char *first = (const char *)at->packed.codes + block * block_bytes + NEAR_BYTES;
    if (s.kind == TILE_ONLY)
        UNROLL for (int i = quad * lines / BLOCK_QUADS; i < (quad + 1) * lines / BLOCK_QUADS; i++)
            __builtin_prefetch(first + i * 64);
}

/* Prefetches one block's share of the next tokens' quantised inputs. A tile that has only some of a
 * strip's rows fetches the same part of them. */
INLINE void prefetch_inputs(const tile *at, int row, size_t block, const tile_shape s) {
    enum { BYTES = TILE_TOKENS * sizeof(input_chunk) };
    const int turns = CHUNK_BLOCKS * STRIP_VECTORS / s.vectors, lines = CEIL_DIV(BYTES, 64 * turns);
    const char *first = (const char *)(at->quantised + TILE_TOKENS) + row * BYTES / STRIP;
    UNROLL for (int i = 0; i < lines; i++)
        __builtin_prefetch(first + block * (BYTES / turns) + i * 64);
}

/* Returns `dot` plus the products of a quad of weights and one of inputs, in each vector lane. */
INLINE vi add_quad(vi dot, vu weights, vi inputs, const weight_format f) {
#if SUMS_IN_HALVES
    if (!sums_in_halves(f))
        return dot + join_halves(add_dot_products((vi){0}, weights, inputs), vi_splat(0x10001));
#endif
    (void)f;
    return add_dot_products(dot, weights, inputs);
}

/* Returns `sum` plus a group's integer dot product, scaled by the weights' scale and the
 * quantisation step of the inputs' `block`. */
INLINE vf add_scaled_dot(vf sum, vi dot, vf scale, const input_chunk *in, size_t block,
                         const weight_format f) {
#if SUMS_IN_HALVES
    if (sums_in_halves(f))
        return vf_fma(vf_from_ints(join_halves(dot, vi_splat(in->multiples[block]))), scale, sum);
#endif
    (void)f;
    return vf_fma(vf_from_ints(dot), scale * in->steps[block], sum);
}

/* Adds to `dot` the integer products of `count` quads, from quad `first` of a block on. */
INLINE void add_quads(tile_integers dot, const tile *at, int row, size_t block, const int first,
                      const int count, const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    UNROLL for (int quad = first; quad < first + count; quad++) {
        const size_t index = block * BLOCK_QUADS + quad;
        vu weights[STRIP_VECTORS];
        prefetch_near(at, block, quad, s);
        UNROLL for (int v = 0; v < s.vectors; v++) weights[v] =
            s.kind == TILE_UNPACKED ? vu_load(at->unpacked->quads[index] + row + v * LANES)
                                    : unpack_quad(&at->packed, block, quad, row + v * LANES, f);
        EACH_IN_TILE(t, v, s) {
            dot[t][v] = add_quad(dot[t][v], weights[v], vi_splat(at->quantised[t].quads[index]), f);
        }
    }
}

/* Sets `dot` to the integer products of `width` columns of a block, the `part`th such run. */
INLINE void dot_columns(tile_integers dot, const tile *at, int row, size_t block, const int part,
                        const int width, const tile_shape s) {
    const size_t group = block * (BLOCK / width) + part;
    EACH_IN_TILE(t, v, s) {
        dot[t][v] = vi_splat(byte_offset(FORMATS[s.type]) ? at->quantised[t].starts[group] : 0);
    }
    add_quads(dot, at, row, block, part * width / 4, width / 4, s);
}

/* Returns a group's scales for LANES of a tile's rows. */
INLINE vf load_scale(const tile *at, size_t group, int row, const tile_shape s) {
    return s.kind == TILE_UNPACKED ? vf_load(at->unpacked->scales[group] + row)
                                   : unpack_scale(&at->packed, group, row, FORMATS[s.type]);
}

/* Returns a group's minimums for LANES of a tile's rows. */
INLINE vf load_minimum(const tile *at, size_t group, int row, const tile_shape s) {
    return s.kind == TILE_UNPACKED ? vf_load(at->unpacked->minimums[group] + row)
                                   : unpack_minimum(&at->packed, group, row, FORMATS[s.type]);
}

/* Adds a block's products to a tile's sums, applying each group's scale as a float. The term of a
 * minimum needs only the sum of the group's inputs. */
INLINE void add_block(tile_sums sum, const tile *at, int row, size_t block, const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    const input_chunk *in = at->quantised;
    UNROLL for (int part = 0; part < BLOCK / f.group; part++) {
        const size_t g = block * (BLOCK / f.group) + part;
        tile_integers dot;
        dot_columns(dot, at, row, block, part, f.group, s);
        EACH_IN_TILE(t, v, s) {
            const vf scale = load_scale(at, g, row + v * LANES, s);
            sum[t][v] = add_scaled_dot(sum[t][v], dot[t][v], scale, &in[t], block, f);
            if (f.has_minimums)
                sum[t][v] = vf_fma(load_minimum(at, g, row + v * LANES, s),
                                   vf_splat(in[t].negated_sums[g]), sum[t][v]);
        }
    }
}

#if SCALES_IN_INTEGERS
/* Adds `dot` to a tile's integer totals, times a group's byte scales and the multiple that the
 * block's step is of its chunk's. */
INLINE void add_to_totals(tile_integers total, tile_integers dot, const tile *at, int row,
                          size_t block, size_t group, const tile_shape s) {
    EACH_IN_TILE(t, v, s) {
        const vi scales = (vi)load_scale(at, group, row + v * LANES, s),
                 multiples = vi_splat(at->quantised[t].multiples[block]);
        total[t][v] += join_halves(dot[t][v], (vi)((v_halves)scales * (v_halves)multiples));
    }
}

/* Adds a packed block's products to a tile's integer totals. */
INLINE void add_block_in_integers(tile_integers total, const tile *at, int row, size_t block,
                                  const tile_shape s) {
    const int groups = BLOCK / FORMATS[s.type].group;
    UNROLL for (int part = 0; part < groups; part++) {
        tile_integers dot;
        dot_columns(dot, at, row, block, part, BLOCK / groups, s);
        add_to_totals(total, dot, at, row, block, block * groups + part, s);
    }
}

/* Adds the products of an unpacked pair of groups, from `block` on, to a tile's integer totals. */
INLINE void add_pair_in_integers(tile_integers total, const tile *at, int row, size_t block,
                                 const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    tile_integers dot;
    EACH_IN_TILE(t, v, s) {
        dot[t][v] = vi_splat(f.offset ? at->quantised[t].negated_sum_pairs[block] : 0);
    }
    add_quads(dot, at, row, block, 0, 2 * f.group / 4, s);
    add_to_totals(total, dot, at, row, block, block * (BLOCK / f.group), s);
}

/* Adds a chunk's integer totals and the terms of its minimums to a tile's sums in memory. */
INLINE void add_totals(tile_integers total, const tile *at, int row, const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    const input_chunk *in = at->quantised;
    const int pairs = f.has_minimums ? CHUNK / f.group / 2 : 0;
    tile_sums sum;
    EACH_IN_TILE(t, v, s) {
        const uint16_t *factors = at->packed.factors + row + v * LANES;
        vi minimums = {0};
        UNROLL for (int pair = 0; pair < pairs; pair++) minimums +=
            join_halves((vi)load_minimum(at, 2 * pair, row + v * LANES, s),
                        vi_splat(in[t].negated_sum_pairs[pair]));
        sum[t][v] = vf_from_ints(total[t][v]) * vf_load_f16(factors);
        if (f.has_minimums)
            sum[t][v] = vf_fma(vf_from_ints(minimums), vf_load_f16(factors + STRIP), sum[t][v]);
        sum[t][v] = vf_fma(sum[t][v], vf_splat(in[t].chunk_step),
                           vf_load(at->sums + t * STRIP + row + v * LANES));
    }
    EACH_IN_TILE(t, v, s) {
        vf_store(at->sums + t * STRIP + row + v * LANES, sum[t][v]);
    }
}
#endif

/* Returns LANES rows, from `row` on, of the first or second column of a pair of a float type. */
INLINE vf load_column(const uint32_t *pair, int second, int row, const int type) {
    if (type == F32)
        return (vf)vu_load(pair + second * STRIP + row);
    if (type == F16)
        return vf_load_f16((const uint16_t *)pair + second * STRIP + row);
    return (vf)(second ? vu_load(pair + row) & 0xffff0000 : vu_load(pair + row) << 16);
}

/* Adds to a tile's sums the products of one block of a float type with float inputs. */
INLINE void add_float_block(tile_sums sum, const tile *at, int row, size_t block,
                            const tile_shape s) {
    const int pair_words = 2 * STRIP * FORMATS[s.type].bits / 32;
    for (size_t quad = block * BLOCK_QUADS; quad < (block + 1) * BLOCK_QUADS; quad++) {
        const uint32_t *words = at->packed.codes + quad * 2 * pair_words;
        if (s.kind == TILE_ONLY)
            UNROLL for (int i = 0; i < 2 * pair_words; i += 16)
                __builtin_prefetch((const char *)(words + i) + NEAR_BYTES);
        UNROLL for (int i = 0; i < 4; i++) EACH_IN_TILE(t, v, s) {
            const vf weights = load_column(words + i / 2 * pair_words, i % 2, row + v * LANES, s.type);
            sum[t][v] = vf_fma(weights, vf_splat(at->in[t * at->in_stride + 4 * quad + i]), sum[t][v]);
        }
    }
}

/* Prefetches what comes before each block of a tile, unless it is its chunk's only one: weights
 * from `ahead`, and the next tile's inputs. */
INLINE void prefetch_far(const tile *at, int row, size_t block, lookahead *ahead,
                         const tile_shape s) {
    if (s.kind == TILE_ONLY)
        return;
    if (s.kind == TILE_PACKED)
        look_ahead(ahead);
    if (is_quantised(s.type) && s.tokens == TILE_TOKENS)
        prefetch_inputs(at, row, block, s);
}

/* Adds the products of a tile's rows from `row` on to its sums. */
INLINE void multiply_tile(const tile *at, int row, lookahead *ahead, const tile_shape s) {
    const size_t blocks = at->packed.blocks;
#if SCALES_IN_INTEGERS
    if (scales_in_integers(FORMATS[s.type])) {
        tile_integers total;
        EACH_IN_TILE(t, v, s) {
            total[t][v] = (vi){0};
        }
        const size_t stride = s.kind == TILE_UNPACKED ? 2 * FORMATS[s.type].group / BLOCK : 1;
        NO_UNROLL for (size_t block = 0; block < blocks; block += stride) {
            UNROLL for (size_t i = 0; i < stride; i++) prefetch_far(at, row, block + i, ahead, s);
            if (s.kind == TILE_UNPACKED)
                add_pair_in_integers(total, at, row, block, s);
            else
                add_block_in_integers(total, at, row, block, s);
        }
        add_totals(total, at, row, s);
        return;
    }
#endif
    tile_sums sum;
    EACH_IN_TILE(t, v, s) {
        sum[t][v] = vf_load(at->sums + t * STRIP + row + v * LANES);
    }
    NO_UNROLL for (size_t block = 0; block < blocks; block++) {
        prefetch_far(at, row, block, ahead, s);
        if (is_quantised(s.type))
            add_block(sum, at, row, block, s);
        else
            add_float_block(sum, at, row, block, s);
    }
    EACH_IN_TILE(t, v, s) {
        vf_store(at->sums + t * STRIP + row + v * LANES, sum[t][v]);
    }
}
