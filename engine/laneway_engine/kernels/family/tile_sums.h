/* These kernels add a tile's products to its sums: in floats, or in integers for a whole chunk. */
#pragma once

#include "tile.h"

/* A stream prefetches a strip's weights in even shares, of `bytes` in each panel. */
typedef struct {
    const char *next;
    size_t bytes;
} stream;

/* Prefetches a stream's next share, and moves past it. */
INLINE void prefetch_share(const tile *at, stream *s) {
    const char *first = wrap_to_next_strip(at, s->next);
    prefetch_in_panels(at, first);
    NO_UNROLL for (size_t i = 64; i < s->bytes; i += 64) prefetch_in_panels(at, first + i);
    s->next += s->bytes;
}

/* A tile that is not wide prefetches these as it goes. */
typedef struct {
    stream weights;     /* of the next chunk */
    const char *inputs; /* of the next tokens */
} tile_lookahead;

/* Prefetches one block's share of what later tiles need. */
INLINE void prefetch_far(const tile *at, tile_lookahead *ahead, const tile_shape s) {
    enum { SHARE = TILE_TOKENS * sizeof(input_chunk) / (CHUNK_BLOCKS * STRIP / TILE_ROWS) };
    if (s.kind == TILE_PACKED)
        prefetch_share(at, &ahead->weights);
    if (s.kind != TILE_UNPACKED && (FORMATS[s.type].bits != 8 || s.tokens < TILE_TOKENS))
        return;
    UNROLL for (int i = 0; i < SHARE; i += 64) __builtin_prefetch(ahead->inputs + i);
    ahead->inputs += SHARE;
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

/* Adds the products of a block of a quantised type to a tile's sums. The term of a minimum needs
 * only the sum of its group's inputs. */
INLINE void add_quantised_block(tile_floats sum, const tile *at, size_t block, const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    UNROLL for (int part = 0; part < BLOCK / f.group; part++) {
        tile_integers dot;
        const size_t group = dot_group(dot, at, block, part, s);
        EACH_IN_TILE (t, v, s) {
            const input_chunk *in = &at->quantised[t];
            sum[t][v] =
                add_scaled_dot(sum[t][v], dot[t][v], load_scale(at, group, v, s), in, block, f);
            if (f.has_minimums)
                sum[t][v] = vf_fma(load_minimum(at, group, v, s), vf_splat(in->negated_sums[group]),
                                   sum[t][v]);
        }
    }
}

/* Returns LANES rows, from `row` on, of column `i` of a quad of a float type. */
INLINE vf load_column(const packed_chunk *c, size_t quad, int i, int row, const int type) {
    if (type == F32)
        return vf_load(locate(c, c->codes, 4 * quad + i, row, 4));
    if (type == F16)
        return vf_load_f16(locate(c, c->codes, 4 * quad + i, row, 2));
    const vu pair = vu_load(locate(c, c->codes, 2 * quad + i / 2, row, 4));
    return (vf)(i % 2 ? pair & 0xffff0000 : pair << 16);
}

/* Adds the products of a block of a float type to a tile's sums. Its inputs stay floats too. */
INLINE void add_float_block(tile_floats sum, const tile *at, size_t block, const tile_shape s) {
    const int quad_bytes = 4 * PANEL * FORMATS[s.type].bits / 8;
    _Pragma("GCC unroll 2") for (size_t q = block * BLOCK_QUADS; q < (block + 1) * BLOCK_QUADS;
                                 q++) {
        if (s.kind == TILE_WIDE)
            UNROLL for (int i = 0; i < quad_bytes; i += 64)
                prefetch_in_panels(at, at->packed.codes + q * quad_bytes + NEAR_BYTES + i);
        UNROLL for (int i = 0; i < 4; i++) {
            EACH_IN_TILE (t, v, s) {
                sum[t][v] = vf_fma(load_column(&at->packed, q, i, v * LANES, s.type),
                                   vf_splat(at->in[t * at->in_stride + 4 * q + i]), sum[t][v]);
            }
        }
    }
}

/* Writes a tile's sums to memory. */
INLINE void store_tile(const tile *at, tile_floats sum, const tile_shape s) {
    EACH_IN_TILE (t, v, s) {
        vf_store(at->sums + t * STRIP + v * LANES, sum[t][v]);
    }
}

/* Adds a tile's products to its sums, one block after another. */
INLINE void multiply_in_floats(const tile *at, tile_lookahead *ahead, const tile_shape s) {
    tile_floats sum;
    EACH_IN_TILE (t, v, s) {
        sum[t][v] = vf_load(at->sums + t * STRIP + v * LANES);
    }
    NO_UNROLL for (size_t block = 0; block < (size_t)at->packed.blocks; block++) {
        prefetch_far(at, ahead, s);
        if (is_quantised(s.type))
            add_quantised_block(sum, at, block, s);
        else
            add_float_block(sum, at, block, s);
    }
    store_tile(at, sum, s);
}

#if SCALES_IN_INTEGERS
/* Adds `dot` to a tile's integer totals, times a group's byte scales and the multiple that the
 * block's step is of its chunk's. */
INLINE void add_to_totals(tile_integers total, tile_integers dot, const tile *at, size_t block,
                          size_t group, const tile_shape s) {
    EACH_IN_TILE (t, v, s) {
        const v_halves scales = (v_halves)load_scale(at, group, v, s),
                       multiples = (v_halves)vi_splat(at->quantised[t].multiples[block]);
        /* The sum is unsigned because it may wrap, for a last tile's spare tokens. */
        total[t][v] = (vi)((vu)total[t][v] + (vu)join_halves(dot[t][v], (vi)(scales * multiples)));
    }
}

/* Adds to a tile's integer totals the products of a packed block, or of the unpacked pair of groups
 * that starts there. */
INLINE void add_integer_blocks(tile_integers total, const tile *at, size_t block,
                               const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    tile_integers dot;
    if (s.kind != TILE_UNPACKED) {
        UNROLL for (int part = 0; part < BLOCK / f.group; part++)
            add_to_totals(total, dot, at, block, dot_group(dot, at, block, part, s), s);
        return;
    }
    EACH_IN_TILE (t, v, s) {
        dot[t][v] = vi_splat(f.offset ? at->quantised[t].negated_sum_pairs[block] : 0);
    }
    add_quads(dot, at, block, 0, 2 * f.group / 4, s);
    add_to_totals(total, dot, at, block, block * (BLOCK / f.group), s);
}

/* Returns a chunk's products for token `t` and vector `v` of a tile, in steps of its input chunk.
 * The minimums' term is exact in integers too, and takes two groups at a time. */
INLINE vf apply_factors(vi total, const tile *at, int t, int v, const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    const vf scaled = vf_from_ints(total) * unpack_factors(&at->packed, false, v * LANES);
    if (!f.has_minimums)
        return scaled;
    vi minimums = {0};
    UNROLL for (int pair = 0; pair < CHUNK / f.group / 2; pair++) minimums += join_halves(
        (vi)load_minimum(at, 2 * pair, v, s), vi_splat(at->quantised[t].negated_sum_pairs[pair]));
    return vf_fma(vf_from_ints(minimums), unpack_factors(&at->packed, true, v * LANES), scaled);
}

/* Adds up a tile's products in integers, and then adds those totals to its sums. */
INLINE void multiply_in_integers(const tile *at, tile_lookahead *ahead, const tile_shape s) {
    tile_integers total;
    tile_floats sum;
    EACH_IN_TILE (t, v, s) {
        total[t][v] = (vi){0};
    }
    const size_t stride = s.kind == TILE_UNPACKED ? 2 * FORMATS[s.type].group / BLOCK : 1;
    NO_UNROLL for (size_t block = 0; block < (size_t)at->packed.blocks; block += stride) {
        UNROLL for (size_t i = 0; i < stride; i++) prefetch_far(at, ahead, s);
        add_integer_blocks(total, at, block, s);
    }
    EACH_IN_TILE (t, v, s) {
        sum[t][v] =
            vf_fma(apply_factors(total[t][v], at, t, v, s), vf_splat(at->quantised[t].chunk_step),
                   vf_load(at->sums + t * STRIP + v * LANES));
    }
    store_tile(at, sum, s);
}
#endif

/* Adds a tile's products to its sums. */
INLINE void multiply_tile(const tile *at, tile_lookahead *ahead, const tile_shape s) {
#if SCALES_IN_INTEGERS
    if (scales_in_integers(FORMATS[s.type])) {
        multiply_in_integers(at, ahead, s);
        return;
    }
#endif
    multiply_in_floats(at, ahead, s);
}
