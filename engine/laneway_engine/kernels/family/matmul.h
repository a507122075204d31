/* These kernels multiply a strip of a matrix by every token, one chunk after another. */
#pragma once

#include "tile_sums.h"

enum {
    PASS_TOKENS = 384, /* tokens that share one reading of the weights */
    WIDE_TILE_TOKENS = MIN(TILE_TOKENS * TILE_VECTORS / STRIP_VECTORS, TILE_TOKENS - 1),
    OUTPUTS_AHEAD = 8, /* how many tokens ahead the outputs are prefetched */
};
_Static_assert(PASS_TOKENS % TILE_TOKENS == 0, "a pass must be whole tiles");

/* Each number of tokens in a tile has its own copy of the code. */
#define EACH_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6)
_Static_assert(TILE_TOKENS <= 6, "EACH_COUNT must reach TILE_TOKENS");

/* A chunk product is what remains of multiplying one chunk by a pass's tokens. */
typedef struct {
    tile next;
    int tokens;
    stream ahead; /* through the next chunk */
} chunk_product;

/* Multiplies all the rows of a chunk by its next few tokens, and moves past those. */
INLINE void multiply_tokens(chunk_product *c, const tile_shape s) {
    tile_lookahead ahead = {c->ahead,
                            (const char *)c->next.quantised + TILE_TOKENS * sizeof(input_chunk)};
    tile at = c->next;
    NO_UNROLL for (int row = 0; row < STRIP; row += TILE_ROWS) {
        if (s.kind == TILE_UNPACKED)
            prefetch_share(&at, &ahead.weights);
        multiply_tile(&at, &ahead, s);
        at.packed = skip_panels(at.packed, TILE_ROWS / PANEL);
        if (s.kind == TILE_UNPACKED)
            at.unpacked += TILE_ROWS / PANEL;
        at.sums += TILE_ROWS;
    }
    c->ahead = ahead.weights;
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
    static __attribute__((noinline, unused)) void multiply_unpacked_##name(chunk_product c) { \
        while (c.tokens > 0) \
            multiply_tokens(&c, (tile_shape){name, TILE_TOKENS, TILE_VECTORS, TILE_UNPACKED}); \
    }
EACH_TYPE(DEFINE_UNPACKED)

/* Unpacks a chunk, and multiplies it by all its tokens. */
INLINE void unpack_and_multiply(chunk_product c, const int type) {
    unpacked_panel unpacked[STRIP / PANEL];
    unpack_chunk(c.next.packed, unpacked, FORMATS[type]);
    c.next.unpacked = unpacked;
#define CALL_UNPACKED(name, ...) \
    if (name == multiplied_as(type)) \
        multiply_unpacked_##name(c);
    EACH_TYPE(CALL_UNPACKED)
}

/* Returns a chunk product whose prefetches are spread evenly over `turns`. That lets a small batch
 * keep the memory bus and the multipliers busy at the same time. */
INLINE chunk_product start_product(tile first, int tokens, unsigned turns, const weight_format f) {
    const unsigned bytes = lay_out_chunk(f, first.packed.blocks).size;
    const char *const next_chunk = first.packed.factors + lay_out_chunk(f, CHUNK_BLOCKS).size;
    return (chunk_product){first, tokens, {next_chunk, CEIL_DIV(bytes, turns)}};
}

/* Multiplies a chunk by `tokens` tokens. `at` is their first tile, of whose packed arrays only the
 * first is set. */
INLINE void multiply_chunk(tile at, int tokens, bool unpack, const int type) {
    const weight_format f = FORMATS[type];
    const chunk_layout layout = lay_out_chunk(f, at.packed.blocks);
    at.packed.scales = at.packed.factors + layout.scales;
    at.packed.minimums = at.packed.factors + layout.minimums;
    at.packed.codes = at.packed.factors + layout.codes;
    if (is_worth_unpacking(f) && unpack) {
        const int tiles = CEIL_DIV(tokens, TILE_TOKENS) * (STRIP / TILE_ROWS);
        unpack_and_multiply(start_product(at, tokens, tiles, f), type);
        return;
    }
    if (tokens > WIDE_TILE_TOKENS) {
        const int tiles = CEIL_DIV(tokens - WIDE_TILE_TOKENS, TILE_TOKENS) * (STRIP / TILE_ROWS);
        chunk_product c = start_product(at, tokens, tiles * at.packed.blocks, f);
        while (c.tokens >= TILE_TOKENS)
            multiply_tokens(&c, (tile_shape){type, TILE_TOKENS, TILE_VECTORS, TILE_PACKED});
#define LAST_TILE(n) \
    if (n > WIDE_TILE_TOKENS && n < TILE_TOKENS && n == c.tokens) \
        multiply_tokens(&c, (tile_shape){type, n, TILE_VECTORS, TILE_PACKED});
        EACH_COUNT(LAST_TILE)
        at = c.next;
        tokens = c.tokens;
    }
#define WIDE_TILE(n) \
    if (n <= WIDE_TILE_TOKENS && n == tokens) \
        multiply_tile(&at, NULL, (tile_shape){type, n, STRIP_VECTORS, TILE_WIDE});
    EACH_COUNT(WIDE_TILE)
}

#define DEFINE_CHUNK(name, ...) \
    static void multiply_chunk_##name(const tile *first, int tokens, bool unpack) { \
        multiply_chunk(*first, tokens, unpack, name); \
    }
EACH_TYPE(DEFINE_CHUNK)
#define CHUNK_KERNEL(name, ...) multiply_chunk_##name,
static void (*const CHUNK_KERNELS[])(const tile *, int, bool) = {EACH_TYPE(CHUNK_KERNEL)};

/* Multiplies a chunk by the second input chunks of those tokens that have one, which few do. */
static void multiply_second_chunks(const product *p, const tile *first, int tokens) {
    const size_t index = first->quantised - p->quantised;
    const bool *const flags = p->has_second + index;
    for (const bool *found = flags; (found = memchr(found, true, flags + tokens - found));
         found++) {
        tile at = *first;
        at.quantised = p->second + index + (found - flags);
        at.sums += (found - flags) * STRIP;
        CHUNK_KERNELS[p->weights->type](&at, 1, false);
    }
}

/* Adds to `sums` the products of a strip with `tokens` tokens from `first` on. */
static void add_strip(const product *p, int strip, int first, int tokens, float *sums) {
    const matrix *m = p->weights;
    const weight_format f = FORMATS[m->type];
    const size_t panel = panel_bytes(f, m->columns), chunk = lay_out_chunk(f, CHUNK_BLOCKS).size;
    const char *const start = m->panels + strip * (STRIP / PANEL) * panel;
    tile at = {.packed.panel_bytes = panel,
               .packed.factors = start,
               .panel_end = start + panel,
               .in_stride = p->in_stride,
               .sums = sums};
    for (int column = 0; column < m->columns; column += CHUNK, at.packed.factors += chunk) {
        at.packed.blocks = chunk_blocks(m->columns, column);
        if (p->quantised)
            at.quantised = p->quantised + (size_t)column / CHUNK * p->tokens + first;
        else
            at.in = p->in + first * p->in_stride + column;
        CHUNK_KERNELS[m->type](&at, tokens, unpacks_first(f, p->tokens));
        if (p->quantised && (scales_in_integers(f) || p->refines))
            multiply_second_chunks(p, &at, tokens);
    }
}

/* Writes a strip's finished `sums` to the outputs of `tokens` tokens from `first` on. */
static void store_strip(const product *p, int strip, int first, int tokens, const float *sums) {
    const matrix *m = p->weights;
    const bool accumulate = p->accumulate;
    const float scale = p->scale;
    const float *bias = m->bias ? m->bias + strip * STRIP : NULL;
    const size_t stride = p->out_stride;
    float *out = p->out + first * stride + strip * STRIP;
    for (int t = 0; t < tokens; t++, sums += STRIP, out += stride) {
        const float unit = (p->quantised ? p->units[first + t] : 1) * scale;
        UNROLL for (int row = 0; row < STRIP; row += LANES) {
            vf sum = vf_load(sums + row) * unit;
            if (row % PANEL == 0 && t + OUTPUTS_AHEAD < tokens)
                __builtin_prefetch(out + OUTPUTS_AHEAD * stride + row, 1);
            if (bias)
                sum += vf_load(bias + row) * scale;
            vf_store(out + row, accumulate ? vf_load(out + row) + sum : sum);
        }
    }
}

/* Computes one strip of a product, which is STRIP outputs for every token. */
static void multiply(const product *p, int strip) {
    _Alignas(64) float sums[PASS_TOKENS * STRIP];
    for (int first = 0; first < p->tokens; first += PASS_TOKENS) {
        const int tokens = MIN(p->tokens - first, PASS_TOKENS);
        memset(sums, 0, CEIL_DIV(tokens, TILE_TOKENS) * TILE_TOKENS * STRIP * sizeof *sums);
        add_strip(p, strip, first, tokens, sums);
        store_strip(p, strip, first, tokens, sums);
    }
}
