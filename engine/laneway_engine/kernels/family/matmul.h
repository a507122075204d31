/* These kernels multiply a strip of a matrix by every token, one chunk after another. */
#pragma once

#include "tile.h"

enum { TILE_ROWS = TILE_VECTORS * LANES };
enum { PASS_TOKENS = 384 }; /* tokens that share one reading of the weights */
#ifndef OPF
#define OPF 8
#endif
#ifndef FAR
#define FAR 1024
#endif
enum { ONLY_TILE_TOKENS = TILE_TOKENS * TILE_VECTORS / STRIP_VECTORS };

/* Each number of tokens in a tile has its own copy of the code. */
#define EACH_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6)
_Static_assert(TILE_TOKENS <= 6, "EACH_COUNT must reach TILE_TOKENS");

/* A chunk product is what remains of multiplying one chunk by a pass's tokens. */
typedef struct {
    tile next;
    int tokens;
    lookahead ahead; /* through the next chunk */
    const char *ahead_end;
} chunk_product;

/* Multiplies all the rows of a chunk by its next few tokens, and moves past those. */
INLINE void multiply_tokens(chunk_product *c, const tile_shape s) {
    if (c->ahead.next >= c->ahead_end)
        c->ahead.lines = 0;
    NO_UNROLL for (int row = 0; row < STRIP; row += TILE_ROWS) {
        if (s.kind == TILE_UNPACKED)
            look_ahead(&c->ahead);
        multiply_tile(&c->next, row, &c->ahead, s);
    }
    if (is_quantised(s.type))
        c->next.quantised += s.tokens;
    else
        c->next.in += s.tokens * c->next.in_stride;
    c->next.sums += s.tokens * STRIP;
    c->tokens -= s.tokens;
}

/* Each of these multiplies an unpacked chunk by all its tokens. The last tile may run on into spare
 * inputs and sums, whose results are not used. */
#define DEFINE_UNPACKED(name, ...) \
    static __attribute__((noinline, unused)) void multiply_unpacked_##name(chunk_product rest) { \
        while (rest.tokens > 0) \
            multiply_tokens(&rest, (tile_shape){name, TILE_TOKENS, TILE_VECTORS, TILE_UNPACKED}); \
    }
EACH_TYPE(DEFINE_UNPACKED)

/* Multiplies the chunk at `start` by `tokens` tokens. `first` has all else for their first tile.
 *
 * With several tiles, the next chunk is prefetched evenly over them all, so that a small batch keeps
 * the memory bus and the multipliers busy at the same time. */
INLINE void multiply_chunk(const char *start, tile first, int tokens, bool unpack, const int type) {
    const weight_format f = FORMATS[type];
    const int blocks = first.packed.blocks;
    const chunk_layout at = lay_out_chunk(f, blocks);
    first.packed = (packed_chunk){(const uint16_t *)start, start + at.scales, start + at.minimums,
                                  (const uint32_t *)(start + at.codes), blocks};
#define ONLY_TILE(n) \
    if (n <= ONLY_TILE_TOKENS && n == tokens && !unpack) { \
        multiply_tile(&first, 0, NULL, (tile_shape){type, n, STRIP_VECTORS, TILE_ONLY}); \
        return; \
    }
    EACH_COUNT(ONLY_TILE)
    const int turns = (unpack ? 1 : blocks) * CEIL_DIV(tokens, TILE_TOKENS) * (STRIP / TILE_ROWS);
    const char *const ahead = start + lay_out_chunk(f, CHUNK_BLOCKS).size + FAR;
    chunk_product c = {first, tokens, {ahead, CEIL_DIV((int)at.size, 64 * turns)}, ahead + at.size};
    if (f.bits < 8 && unpack) {
        unpacked_chunk unpacked;
        unpack_chunk(first.packed, &unpacked, f);
        c.next.unpacked = &unpacked;
#define CALL_UNPACKED(name, ...) \
    if (name == multiplied_as(type)) \
        multiply_unpacked_##name(c);
        EACH_TYPE(CALL_UNPACKED)
        return;
    }
    while (c.tokens >= TILE_TOKENS)
        multiply_tokens(&c, (tile_shape){type, TILE_TOKENS, TILE_VECTORS, TILE_PACKED});
#define LAST_TILE(n) \
    if (n < TILE_TOKENS && n == c.tokens) \
        multiply_tokens(&c, (tile_shape){type, n, TILE_VECTORS, TILE_PACKED});
    EACH_COUNT(LAST_TILE)
}

#define DEFINE_CHUNK(name, ...) \
    static void multiply_chunk_##name(const char *start, const tile *first, int tokens, bool unpack) { \
        multiply_chunk(start, *first, tokens, unpack, name); \
    }
EACH_TYPE(DEFINE_CHUNK)
#define CHUNK_KERNEL(name, ...) multiply_chunk_##name,
static void (*const CHUNK_KERNELS[])(const char *, const tile *, int, bool) = {EACH_TYPE(CHUNK_KERNEL)};

/* Multiplies a chunk by the second input chunks of those tokens that have one, which few do. */
static void multiply_second_chunks(const product *p, const char *chunk, tile at, int tokens) {
    const size_t first = at.quantised - p->quantised;
    const bool *const flags = p->has_second + first;
    float *const sums = at.sums;
    for (const bool *found = flags; (found = memchr(found, true, flags + tokens - found)); found++) {
        at.quantised = p->second + first + (found - flags);
        at.sums = sums + (found - flags) * STRIP;
        CHUNK_KERNELS[p->weights->type](chunk, &at, 1, false);
    }
}

/* Writes a strip's finished `sums` to the outputs of `count` tokens from `first` on. */
static void store_sums(const product *p, int strip, int first, int count, const float *sums) {
    const matrix *m = p->weights;
    const bool in_units = sums_in_units(FORMATS[m->type]),
               accumulate = p->accumulate;
    const float *bias = m->bias ? m->bias + strip * STRIP : NULL;
    for (int token = first; token < first + count; token++, sums += STRIP) {
        float *out = p->out + token * p->out_stride + strip * STRIP;
        UNROLL for (int row = 0; row < STRIP; row += 16)
            __builtin_prefetch(out + OPF * p->out_stride + row, 1);
        const float unit = in_units ? p->units[token] : 1;
        UNROLL for (int row = 0; row < STRIP; row += LANES) {
            vf sum = vf_load(sums + row) * unit;
            if (bias)
                sum += vf_load(bias + row);
            vf_store(out + row, accumulate ? vf_load(out + row) + sum : sum);
        }
    }
}

/* Computes one strip of a product, which is STRIP outputs for every token. */
static void multiply(const product *p, int strip) {
    const matrix *m = p->weights;
    const size_t chunk_bytes = lay_out_chunk(FORMATS[m->type], CHUNK_BLOCKS).size;
    _Alignas(64) float sums[PASS_TOKENS * STRIP];
    for (int first = 0; first < p->tokens; first += PASS_TOKENS) {
        const char *chunk = m->strips + strip * strip_bytes(FORMATS[m->type], m->columns);
        const int tokens = MIN(p->tokens - first, PASS_TOKENS);
        tile at = {.in_stride = p->in_stride, .sums = sums};
        memset(sums, 0, CEIL_DIV(tokens, TILE_TOKENS) * TILE_TOKENS * STRIP * sizeof *sums);
        for (int column = 0; column < m->columns; column += CHUNK, chunk += chunk_bytes) {
            at.packed.blocks = chunk_blocks(m->columns, column);
            if (p->quantised)
                at.quantised = p->quantised + (size_t)column / CHUNK * p->tokens + first;
            else
                at.in = p->in + first * p->in_stride + column;
            CHUNK_KERNELS[m->type](chunk, &at, tokens, unpacks_first(FORMATS[m->type], p->tokens));
            if (scales_in_integers(FORMATS[m->type]))
                multiply_second_chunks(p, chunk, at, tokens);
        }
        store_sums(p, strip, first, tokens, sums);
    }
}
