/* These kernels multiply matrices. Each vector lane is one output row, so no sum crosses lanes. */
#pragma once

#include "vector.h"

_Static_assert(TILE_TOKENS <= MAX_TILE_TOKENS, "the quantised inputs are sized by the maximum");
enum { TILE_ROWS = TILE_VECTORS * LANES, TILE_PANELS = CEIL_DIV(TILE_ROWS, PANEL) };
#define Q8_FLIP (Q8_OFFSET ? 0 : 0x80808080) /* takes the stored offset off */
enum { NEAR_WORDS = 256 }; /* how far ahead to fetch weights that are used only once */
enum { WIDEN_FROM_TOKENS = 4 * TILE_TOKENS, WIDEN_UP_TO_COLUMNS = 8192 };

/* Returns the offset of a tile's vector `v` from its first vector, in an array that has
 * `panel_items` items for each panel. */
INLINE size_t vector_offset(int v, size_t panel_items) {
    return v * LANES / PANEL * panel_items + v * LANES % PANEL;
}

/* Loads the weights for inputs 4 * group to 4 * group + 3 of a block, as one byte each. */
INLINE vu load_weight_group(const uint32_t *block, int group, const int type) {
    if (type == WEIGHTS_Q4)
        return vu_load(block + group / 2 * PANEL) >> (group % 2 * 4) & 0x0f0f0f0f;
    return vu_load(block + group * PANEL) ^ Q8_FLIP;
}

/* Returns `sum` plus a block's integer dot product, scaled by the weights' scale and the inputs'
 * quantisation step. */
INLINE vf add_scaled_dot(vf sum, vi dot, vf scale, const input_block *in) {
#if SUMS_IN_HALVES
    return vf_fma(vf_from_ints(join_halves(dot, vi_splat(in->units_twice))), scale, sum);
#else
    return vf_fma(vf_from_ints(dot), scale * in->step, sum);
#endif
}

/* Adds to a tile's sums the products of one block of q8 or q4 weights with quantised inputs. */
INLINE void add_integer_block(vf sum[][TILE_VECTORS], const uint32_t *words, const uint16_t *scales,
                              size_t blocks, const input_block *in, const int type,
                              const int tokens) {
    vi dot[TILE_TOKENS][TILE_VECTORS];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        dot[t][v] = vi_splat(in[t].start);
    UNROLL for (int group = 0; group < BLOCK / 4; group++) {
        vu weights[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load_weight_group(
            words + vector_offset(v, blocks * block_lines(type) * PANEL), group, type);
        UNROLL for (int t = 0; t < tokens; t++) {
            int32_t four;
            memcpy(&four, in[t].values + 4 * group, sizeof four);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) dot[t][v] =
                add_dot_products(dot[t][v], weights[v], vi_splat(four));
        }
    }
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        vf scale = vf_load_f16(scales + vector_offset(v, blocks * PANEL));
        UNROLL for (int t = 0; t < tokens; t++) sum[t][v] =
            add_scaled_dot(sum[t][v], dot[t][v], scale, &in[t]);
    }
}

/* Adds to a tile's sums the products of one block of bf16 weights with float inputs. */
INLINE void add_bf16_block(vf sum[][TILE_VECTORS], const uint32_t *words, size_t blocks,
                           const float *in, size_t in_stride, const int tokens) {
    for (int i = 0; i < BLOCK; i += 2, words += PANEL)
        UNROLL for (int odd = 0; odd < 2; odd++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            vu pair = vu_load(words + vector_offset(v, blocks * block_lines(WEIGHTS_BF16) * PANEL));
            vf weights = (vf)(odd ? pair & 0xffff0000 : pair << 16);
            UNROLL for (int t = 0; t < tokens; t++) sum[t][v] =
                vf_fma(weights, vf_splat(in[t * in_stride + i + odd]), sum[t][v]);
        }
}

/* Prefetches the weights NEAR_WORDS ahead in each panel of a tile, when one tile covers all the
 * tokens. Near the end of a panel, the prefetches go on in the next tile. */
INLINE void prefetch_panels(const uint32_t *words, size_t block, size_t blocks, size_t lines) {
    const size_t panel_words = blocks * lines * PANEL;
    words += NEAR_WORDS;
    if (block * lines * PANEL + NEAR_WORDS >= panel_words)
        words += (TILE_PANELS - 1) * panel_words;
    UNROLL for (int panel = 0; panel < TILE_PANELS; panel++)
        UNROLL for (size_t i = 0; i < lines; i++)
            __builtin_prefetch(words + panel * panel_words + i * PANEL);
}

/* Computes TILE_ROWS outputs from `row`, for `tokens` tokens from `token`. */
INLINE void multiply_tile(const product *p, int row, int token, lookahead *ahead, const int type,
                          const int tokens) {
    const matrix *m = p->weights;
    const size_t blocks = m->columns / BLOCK, first = row / PANEL * blocks,
                 lines = block_lines(type);
    vf sum[TILE_TOKENS][TILE_VECTORS];
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sum[t][v] = (vf){0};
    for (size_t b = 0; b < blocks; b++) {
        const uint32_t *words = m->words + (first + b) * lines * PANEL + row % PANEL;
        if (TILE_PANELS > 1 && p->tokens <= TILE_TOKENS)
            prefetch_panels(words, b, blocks, lines);
        else
            look_ahead(ahead);
        if (type == WEIGHTS_BF16) {
            add_bf16_block(sum, words, blocks, p->in + token * p->in_stride + b * BLOCK,
                           p->in_stride, tokens);
        } else {
            const uint16_t *scales = m->scales + (first + b) * PANEL + row % PANEL;
            __builtin_prefetch(scales + blocks * STRIP, 0, 2);
            add_integer_block(sum, words, scales, blocks,
                              p->quantised + token * blocks + b * TILE_TOKENS, type, tokens);
        }
    }
    const product at = *p; /* a copy, or its fields would be read again after each store */
    const float *const bias = m->bias;
    UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        float *out = at.out + (token + t) * at.out_stride + row + v * LANES;
        if (SUMS_IN_HALVES && type != WEIGHTS_BF16)
            sum[t][v] *= at.units[token + t];
        if (bias)
            sum[t][v] += vf_load(bias + row + v * LANES);
        vf_store(out, at.accumulate ? vf_load(out) + sum[t][v] : sum[t][v]);
    }
}

/* Computes one strip's outputs for all tokens, a tile at a time.
 *
 * The next rows' weights are fetched evenly over all the token tiles of these rows, so that a small
 * batch keeps the memory bus and the multipliers busy at the same time. */
INLINE void multiply_strip(const product *p, int strip, const int type) {
    const size_t row_words = (size_t)p->weights->columns / BLOCK * block_lines(type);
    const int lines = CEIL_DIV(TILE_ROWS * block_lines(type), PANEL);
    const int lines_per_tile = CEIL_DIV(lines, CEIL_DIV(p->tokens, TILE_TOKENS));
    const size_t distance = p->tokens <= TILE_TOKENS ? NEAR_WORDS : TILE_ROWS * row_words;
    for (int row = strip * STRIP; row < (strip + 1) * STRIP; row += TILE_ROWS) {
        lookahead ahead = {(const char *)(p->weights->words + row * row_words + distance), 0};
        for (int token = 0, owed = lines; token < p->tokens; token += TILE_TOKENS) {
            ahead.lines = MIN(owed, lines_per_tile);
            owed -= ahead.lines;
            const int tokens = MIN(p->tokens - token, TILE_TOKENS);
            UNROLL for (int n = 1; n <= TILE_TOKENS; n++) /* one copy of the tile for each count */
                if (n == tokens) multiply_tile(p, row, token, &ahead, type, n);
        }
    }
}

/* Computes one strip of a product with q8 weights. */
static __attribute__((noinline)) void multiply_q8(const product *p, int strip) {
    multiply_strip(p, strip, WEIGHTS_Q8);
}

/* Computes one strip of a product with q4 weights, after spreading their nibbles into bytes. With
 * many tokens, that saves unpacking them for every tile. The sums are the same. */
static __attribute__((noinline)) void multiply_q4_widened(const product *p, int strip) {
    _Alignas(64) uint32_t bytes[STRIP * WIDEN_UP_TO_COLUMNS / 4];
    const matrix *m = p->weights;
    const size_t row = (size_t)strip * STRIP, blocks = m->columns / BLOCK;
    const uint32_t *nibbles = m->words + row * blocks * block_lines(WEIGHTS_Q4);
    for (size_t line = 0; line < STRIP / PANEL * blocks * block_lines(WEIGHTS_Q8); line += 2)
        UNROLL for (int i = 0; i < 2 * PANEL; i += LANES) {
            const vu words =
                load_weight_group(nibbles + line / 2 * PANEL + i % PANEL, i / PANEL, WEIGHTS_Q4) ^
                Q8_FLIP;
            memcpy(bytes + line * PANEL + i, &words, sizeof words);
        }
    const matrix wide = {WEIGHTS_Q8,
                         STRIP,
                         m->columns,
                         bytes,
                         m->scales + row * blocks,
                         m->gains,
                         m->bias ? m->bias + row : NULL};
    product view = *p;
    view.weights = &wide;
    view.out += row;
    multiply_q8(&view, 0);
}

/* Computes one strip of a product, which is STRIP outputs for every token, with the kernel that
 * suits its weights. */
static void multiply(const product *p, int strip) {
    if (p->weights->type == WEIGHTS_Q8)
        multiply_q8(p, strip);
    else if (p->weights->type == WEIGHTS_BF16)
        multiply_strip(p, strip, WEIGHTS_BF16);
    else if (p->tokens >= WIDEN_FROM_TOKENS && p->weights->columns <= WIDEN_UP_TO_COLUMNS)
        multiply_q4_widened(p, strip);
    else
        multiply_strip(p, strip, WEIGHTS_Q4);
}
