/* These kernels multiply matrices. Each vector lane is one output row, so no sum crosses lanes. */
#pragma once

#include "unpack.h"

enum { TILE_ROWS = TILE_VECTORS * LANES };
enum { PASS_TOKENS = 384 };     /* tokens that share one reading of the weights */
enum { PREFETCH_BYTES = 4096 }; /* how far beyond the current chunk the prefetches start */

typedef vf tile_sums[TILE_TOKENS][TILE_VECTORS];

#define EACH_IN_TILE(t, v) \
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

/* A tile is TILE_ROWS rows of one chunk, and the inputs of a few tokens for that chunk. */
typedef struct {
    const uint32_t *words; /* quads, or the values of a float type */
    const float *scales, *added;
    const input_chunk *quantised;
    const float *in; /* for a float type */
    size_t in_stride;
    int blocks;
} tile;

/* Returns `dot` plus the products of a quad of weights and a quad of inputs, in each vector lane.
 */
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
INLINE vf add_scaled_dot(vf sum, vi dot, vf scale, const input_chunk *in, int block,
                         const weight_format f) {
#if SUMS_IN_HALVES
    if (sums_in_halves(f))
        return vf_fma(vf_from_ints(join_halves(dot, vi_splat(in->units_twice[block]))), scale, sum);
#endif
    (void)f;
    return vf_fma(vf_from_ints(dot), scale * in->steps[block], sum);
}

/* Adds to a tile's sums the products of group `g`, which lies in `block`. */
INLINE void add_group(tile_sums sum, const tile *at, int block, int g, const weight_format f,
                      const int tokens) {
    const input_chunk *in = at->quantised;
    vi dot[TILE_TOKENS][TILE_VECTORS];
    EACH_IN_TILE(t, v) dot[t][v] = vi_splat(byte_offset(f) ? in[t].starts[g] : 0);
    UNROLL for (int i = 0; i < f.group / 4; i++) {
        const int quad = g * (f.group / 4) + i;
        vu weights[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] =
            vu_load(at->words + quad * STRIP + v * LANES);
        EACH_IN_TILE(t, v)
        dot[t][v] = add_quad(dot[t][v], weights[v], vi_splat(in[t].quads[quad]), f);
    }
    EACH_IN_TILE(t, v)
    sum[t][v] = add_scaled_dot(sum[t][v], dot[t][v], vf_load(at->scales + g * STRIP + v * LANES),
                               &in[t], block, f);
}

/* Adds to a tile's sums the terms of its minimums, which need only each group's sum of inputs. */
INLINE void add_minimums(tile_sums sum, const tile *at, const weight_format f, const int tokens) {
    for (int g = 0; g < at->blocks * (BLOCK / f.group); g++)
        EACH_IN_TILE(t, v)
    sum[t][v] = vf_fma(vf_load(at->added + g * STRIP + v * LANES),
                       vf_splat(at->quantised[t].sums[g]), sum[t][v]);
}

/* Returns one column of LANES rows of a float type. `words` is as in a tile. */
INLINE vf load_column(const uint32_t *words, int column, int row, const int type) {
    if (type == F32)
        return (vf)vu_load(words + column * STRIP + row);
    if (type == F16)
        return vf_load_f16((const uint16_t *)words + column * STRIP + row);
    const vu pair = vu_load(words + column / 2 * STRIP + row);
    return (vf)(column % 2 ? pair & 0xffff0000 : pair << 16);
}

/* Adds to a tile's sums the products of one block of a float type with float inputs. */
INLINE void add_float_block(tile_sums sum, const tile *at, int block, const int type,
                            const int tokens) {
    for (int pair = block * BLOCK / 2; pair < (block + 1) * BLOCK / 2; pair++) {
        const uint32_t *words = at->words + pair * FORMATS[type].bits / 16 * STRIP;
        UNROLL for (int i = 0; i < 2; i++) EACH_IN_TILE(t, v) sum[t][v] =
            vf_fma(load_column(words, i, v * LANES, type),
                   vf_splat(at->in[t * at->in_stride + 2 * pair + i]), sum[t][v]);
    }
}

/* Adds a tile's products to `sums`, which is [token][STRIP]. */
INLINE void multiply_tile(const tile *at, float *sums, lookahead *ahead, const int type,
                          const int tokens) {
    const weight_format f = FORMATS[type];
    tile_sums sum;
    EACH_IN_TILE(t, v) sum[t][v] = vf_load(sums + t * STRIP + v * LANES);
    for (int b = 0; b < at->blocks; b++) {
        look_ahead(ahead);
        if (!is_quantised(type))
            add_float_block(sum, at, b, type, tokens);
        else
            UNROLL for (int i = 0; i < BLOCK / f.group; i++)
                add_group(sum, at, b, b * (BLOCK / f.group) + i, f, tokens);
    }
    if (f.has_minimums)
        add_minimums(sum, at, f, tokens);
    EACH_IN_TILE(t, v) vf_store(sums + t * STRIP + v * LANES, sum[t][v]);
}

/* Adds to `sums` the products of one chunk with `count` tokens from `first` on.
 *
 * As many bytes as the chunk has are prefetched meanwhile, evenly over the work, so that a small
 * batch keeps the memory bus and the multipliers busy at the same time. */
INLINE void multiply_chunk(const product *p, const char *chunk, int column, int first, int count,
                           float sums[][STRIP], const int type) {
    const weight_format f = FORMATS[type];
    const bool in_place = !is_quantised(type) || is_multiplied_in_place(f);
    const int blocks = chunk_blocks(p->weights->columns, column);
    const size_t size = lay_out_chunk(f, blocks).size;
    const int turns = blocks * (CEIL_DIV(count, TILE_TOKENS) * (STRIP / TILE_ROWS) + 2 * !in_place);
    lookahead ahead = {chunk + PREFETCH_BYTES, CEIL_DIV((int)size, 64 * turns)};
    const char *const last = ahead.next + size;
    unpacked_chunk unpacked;
    if (is_quantised(type))
        unpack_chunk(chunk, blocks, &unpacked, &ahead, f);
    for (int token = 0; token < count; token += TILE_TOKENS)
        for (int row = 0; row < STRIP; row += TILE_ROWS) {
            tile at = {.blocks = blocks, .in_stride = p->in_stride};
            at.words = in_place ? (const uint32_t *)chunk + (type == F16 ? row / 2 : row)
                                : &unpacked.quads[0][row];
            if (is_quantised(type)) {
                at.scales = &unpacked.scales[0][row];
                at.added = &unpacked.added[0][row];
                at.quantised = p->quantised + (size_t)column / CHUNK * p->tokens + first + token;
            } else {
                at.in = p->in + (first + token) * p->in_stride + column;
            }
            if (ahead.next >= last)
                ahead.lines = 0;
            const int tokens = MIN(count - token, TILE_TOKENS);
            UNROLL for (int n = 1; n <= TILE_TOKENS; n++) /* one copy of the tile for each count */
                if (n == tokens) multiply_tile(&at, &sums[token][row], &ahead, type, n);
        }
}

/* Writes a strip's finished sums to the outputs of `count` tokens from `first` on. */
static void store_sums(const product *p, int strip, int first, int count, float sums[][STRIP]) {
    const matrix *m = p->weights;
    const bool in_units = is_quantised(m->type) && sums_in_halves(FORMATS[m->type]),
               accumulate = p->accumulate;
    const float *bias = m->bias ? m->bias + strip * STRIP : NULL;
    for (int t = 0; t < count; t++) {
        float *out = p->out + (first + t) * p->out_stride + strip * STRIP;
        const float unit = in_units ? p->units[first + t] : 1;
        UNROLL for (int row = 0; row < STRIP; row += LANES) {
            vf sum = vf_load(&sums[t][row]) * unit;
            if (bias)
                sum += vf_load(bias + row);
            vf_store(out + row, accumulate ? vf_load(out + row) + sum : sum);
        }
    }
}

typedef void chunk_kernel(const product *, const char *, int, int, int, float[][STRIP]);

#define DEFINE_KERNEL(name, ...) \
    static void multiply_##name(const product *p, const char *chunk, int column, int first, \
                                int count, float sums[][STRIP]) { \
        multiply_chunk(p, chunk, column, first, count, sums, name); \
    }
EACH_FLOAT_TYPE(DEFINE_KERNEL)
EACH_QUANTISED_TYPE(DEFINE_KERNEL)
#define KERNEL_NAME(name, ...) multiply_##name,
static chunk_kernel *const CHUNK_KERNELS[] = {EACH_FLOAT_TYPE(KERNEL_NAME)
                                                  EACH_QUANTISED_TYPE(KERNEL_NAME)};

/* Computes one strip of a product, which is STRIP outputs for every token. */
static void multiply(const product *p, int strip) {
    const matrix *m = p->weights;
    const weight_format f = FORMATS[m->type];
    const size_t chunk_bytes = lay_out_chunk(f, CHUNK_BLOCKS).size;
    _Alignas(64) float sums[PASS_TOKENS][STRIP];
    for (int first = 0; first < p->tokens; first += PASS_TOKENS) {
        const int count = MIN(p->tokens - first, PASS_TOKENS);
        const char *chunk = m->strips + strip * strip_bytes(f, m->columns);
        memset(sums, 0, count * sizeof *sums);
        for (int column = 0; column < m->columns; column += CHUNK, chunk += chunk_bytes)
            CHUNK_KERNELS[m->type](p, chunk, column, first, count, sums);
        store_sums(p, strip, first, count, sums);
    }
}
