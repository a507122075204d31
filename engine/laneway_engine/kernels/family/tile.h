/* A tile is one or two panels of a chunk, and a few tokens' inputs. These kernels prefetch and load
 * its weights, and take its integer dot products.
 *
 * Each vector lane is one output row, so no sum crosses lanes, and every shape of tile gives the
 * same bits. */
#pragma once

#include "unpack.h"

enum { STRIP_VECTORS = STRIP / LANES, TILE_ROWS = TILE_VECTORS * LANES };
_Static_assert(TILE_ROWS % PANEL == 0, "a tile must be whole panels");

typedef enum {
    TILE_WIDE,     /* it has so few tokens that it spans the strip, which it unpacks as it goes */
    TILE_PACKED,   /* it is one of several, and each unpacks its own rows */
    TILE_UNPACKED, /* it reads a chunk that was unpacked beforehand */
} tile_kind;

/* A tile's shape is known at compile time, so that its sums stay in registers. */
typedef struct {
    int type, tokens, vectors;
    tile_kind kind;
} tile_shape;

/* A tile holds the addresses of its first panel's weights, and its first token's inputs and sums.
 */
typedef struct {
    packed_chunk packed;
    const unpacked_panel *unpacked;
    const char *panel_end; /* of the strip's first panel */
    const input_chunk *quantised;
    const float *in; /* for a float type */
    size_t in_stride;
    float *sums; /* [token][STRIP] */
} tile;

typedef vf tile_floats[TILE_TOKENS][STRIP_VECTORS];
typedef vi tile_integers[TILE_TOKENS][STRIP_VECTORS];

#define EACH_IN_TILE(t, v, s) \
    UNROLL for (int t = 0; t < s.tokens; t++) UNROLL for (int v = 0; v < s.vectors; v++)

/* This is entry `index` of one of an unpacked chunk's arrays, for a tile's vector `v`. */
#define UNPACKED(at, array, index, v) \
    (at->unpacked[v * LANES / PANEL].array[index] + v * LANES % PANEL)

/* Returns a group's scales for a tile's vector `v`, as `unpack_scale` gives them. */
INLINE vf load_scale(const tile *at, size_t group, int v, const tile_shape s) {
    return s.kind == TILE_UNPACKED ? vf_load(UNPACKED(at, scales, group, v))
                                   : unpack_scale(&at->packed, group, v * LANES, FORMATS[s.type]);
}

/* Returns a group's minimums for a tile's vector `v`, as `unpack_minimum` gives them. */
INLINE vf load_minimum(const tile *at, size_t group, int v, const tile_shape s) {
    return s.kind == TILE_UNPACKED ? vf_load(UNPACKED(at, minimums, group, v))
                                   : unpack_minimum(&at->packed, group, v * LANES, FORMATS[s.type]);
}

/* Returns where the reading of a strip's first panel gets to at `address`. Past that panel's end,
 * it goes on in the next strip. */
INLINE const char *wrap_to_next_strip(const tile *at, const char *address) {
    return address < at->panel_end ? address
                                   : address + (STRIP / PANEL - 1) * at->packed.panel_bytes;
}

/* Prefetches a cache line of a strip's first panel, and the same line of its other panels. */
INLINE void prefetch_in_panels(const tile *at, const char *line) {
    UNROLL for (int panel = 0; panel < STRIP / PANEL; panel++)
        __builtin_prefetch(line + panel * at->packed.panel_bytes);
}

/* In a wide tile, prefetches the share of each panel's weights that falls to one quad of a
 * block. Memory is fastest when such requests come evenly, and in several streams. */
INLINE void prefetch_near(const tile *at, size_t block, int quad, const tile_shape s) {
    const size_t bytes = lay_out_chunk(FORMATS[s.type], CHUNK_BLOCKS).size / CHUNK_BLOCKS,
                 lines = CEIL_DIV(bytes, 64), first = quad * lines / BLOCK_QUADS,
                 end = (quad + 1) * lines / BLOCK_QUADS;
    const size_t distance = FORMATS[s.type].bits == 8 ? NEAR_BYTES_Q8 : NEAR_BYTES;
    const char *ahead = wrap_to_next_strip(at, at->packed.codes + block * bytes + distance);
    if (s.kind == TILE_WIDE)
        UNROLL for (size_t i = first; i < end; i++) prefetch_in_panels(at, ahead + i * 64);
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

#if MULTIPLIES_SQUARES
/* Does the work of `add_quads` for an unpacked tile, two tokens and two rows at a time. */
INLINE void add_quads_in_squares(tile_integers dot, const tile *at, size_t first, const int count,
                                 const tile_shape s) {
    tile_integers squares; /* an odd token's place has the high rows of it and of the one before */
    EACH_IN_TILE (t, v, s) {
        squares[t][v] = zip_halves(dot[t & ~1][v], dot[t | 1][v], t & 1);
    }
    UNROLL for (int quad = 0; quad < count; quad += 2) {
        EACH_IN_TILE (t, v, s) {
            const vi inputs = load_token_pair(at->quantised[t & ~1].quads + first + quad,
                                              at->quantised[t | 1].quads + first + quad);
            squares[t][v] = add_square(
                squares[t][v], vu_load(UNPACKED(at, quads, first + quad + t % 2, v)), inputs);
        }
    }
    EACH_IN_TILE (t, v, s) {
        dot[t][v] = zip_halves(squares[t & ~1][v], squares[t | 1][v], t & 1);
    }
}
#endif

/* Adds to `dot` the integer products of `count` quads, from quad `first` of a block on. */
INLINE void add_quads(tile_integers dot, const tile *at, size_t block, const int first,
                      const int count, const tile_shape s) {
    const weight_format f = FORMATS[s.type];
#if MULTIPLIES_SQUARES
    if (s.kind == TILE_UNPACKED) {
        add_quads_in_squares(dot, at, block * BLOCK_QUADS + first, count, s);
        return;
    }
#endif
    UNROLL for (int quad = first; quad < first + count; quad++) {
        const size_t index = block * BLOCK_QUADS + quad;
        vu weights[STRIP_VECTORS];
        prefetch_near(at, block, quad, s);
        UNROLL for (int v = 0; v < s.vectors; v++) weights[v] =
            s.kind == TILE_UNPACKED ? vu_load(UNPACKED(at, quads, index, v))
                                    : unpack_quad(&at->packed, block, quad, v * LANES, f);
        EACH_IN_TILE (t, v, s) {
            dot[t][v] = add_quad(dot[t][v], weights[v], vi_splat(at->quantised[t].quads[index]), f);
        }
    }
}

/* Sets `dot` to the integer products of group `part` of a block, and returns that group's number
 * in the chunk. */
INLINE size_t dot_group(tile_integers dot, const tile *at, size_t block, const int part,
                        const tile_shape s) {
    const weight_format f = FORMATS[s.type];
    const size_t group = block * (BLOCK / f.group) + part;
    EACH_IN_TILE (t, v, s) {
        dot[t][v] = vi_splat(byte_offset(f) ? at->quantised[t].starts[group] : 0);
    }
    add_quads(dot, at, block, part * f.group / 4, f.group / 4, s);
    return group;
}
