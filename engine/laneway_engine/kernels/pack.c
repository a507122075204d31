/* These functions quantise weights into the packed layout, and read a row back.
 *
 * Every kernel family uses this one portable copy, so a packed file is the same on every machine.
 * Each vector lane works on one output row. */
#include <math.h>

#include "simd/portable.h"

enum { Q8_TRIALS = 8, Q4_TRIALS = 16 };

/* A block fit is one way to quantise a block: integer levels, their scale, and the squared
 * error. */
typedef struct {
    vi levels[BLOCK];
    vf scale, error;
} block_fit;

/* Returns the nearest values that a finite f16 can hold, still as floats. */
static vf round_to_f16(vf v) {
    uint16_t halves[LANES];
    vf_store_f16(halves, vf_min(vf_max(v, vf_splat(-65504)), vf_splat(65504)));
    return vf_load_f16(halves);
}

static vf divide_or_zero(vf a, vf b) { return vf_select(b != 0, a / b, (vf){0}); }

/* Returns the larger squared norm of a block's two halves; see WEIGHT_NORM_LIMIT. */
static vf half_norm_squared(const vf x[BLOCK]) {
    vf halves[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < BLOCK; i++) halves[i / 2 % 2] += x[i] * x[i];
    return vf_max(halves[0], halves[1]);
}

/* Rounds a block to multiples of `step`, and fits a scale to those levels. The result replaces
 * `best` where its error is lower and its norm is within WEIGHT_NORM_LIMIT. */
static void try_step_size(block_fit *best, const vf x[BLOCK], vf step, int type) {
    const vf inverse = divide_or_zero(vf_splat(1), step);
    const vf low = vf_splat(type == WEIGHTS_Q8 ? -127 : -8),
             high = vf_splat(type == WEIGHTS_Q8 ? 127 : 7);
    vf levels[BLOCK], cross = {0}, squares = {0}, error = {0};
    for (int i = 0; i < BLOCK; i++) {
        levels[i] = vf_from_ints(vf_round(vf_min(vf_max(x[i] * inverse, low), high)));
        cross += levels[i] * x[i];
        squares += levels[i] * levels[i];
    }
    const vf scale = round_to_f16(divide_or_zero(cross, squares));
    for (int i = 0; i < BLOCK; i++)
        error += (levels[i] * scale - x[i]) * (levels[i] * scale - x[i]);
    const vi better = (error < best->error) &
                      (half_norm_squared(levels) <= (float)(WEIGHT_NORM_LIMIT * WEIGHT_NORM_LIMIT));
    for (int i = 0; i < BLOCK; i++)
        best->levels[i] = (vf_round(levels[i]) & better) | (best->levels[i] & ~better);
    best->scale = vf_select(better, scale, best->scale);
    best->error = vf_select(better, error, best->error);
}

/* Returns the quantisation of a block that has the least error, among several step sizes. */
static block_fit fit_block(const vf x[BLOCK], int type) {
    block_fit best = {.error = vf_splat(INFINITY)};
    vf extreme = {0};
    for (int i = 0; i < BLOCK; i++)
        extreme = vf_select(vf_abs(x[i]) > vf_abs(extreme), x[i], extreme);
    if (type == WEIGHTS_Q4) { /* the extreme takes the side that has eight levels */
        for (int trial = 0; trial < Q4_TRIALS; trial++)
            try_step_size(&best, x, extreme / (-6.8f - 0.16f * (float)trial), type);
        return best;
    }
    vf norm = half_norm_squared(x);
    for (int lane = 0; lane < LANES; lane++)
        norm[lane] = sqrtf(norm[lane]);
    const vf finest = vf_max(vf_abs(extreme) / 127, norm / (float)WEIGHT_NORM_LIMIT);
    for (int trial = 0; trial < Q8_TRIALS; trial++) /* all but the first two are sure to fit */
        try_step_size(&best, x, finest * (1 + 0.006f * (float)trial), type);
    return best;
}

/* Returns the bits of the nearest bf16 values. Ties go to even. */
static vu round_to_bf16(vf v) { return ((vu)v + 0x7fff + ((vu)v >> 16 & 1)) >> 16; }

/* Returns a word whose four bytes are four levels, each plus `offset`. */
static vu pack_four_levels(const vi levels[4], int offset) {
    vu word = {0};
    for (int i = 0; i < 4; i++)
        word |= (vu)(levels[i] + offset) << 8 * i;
    return word;
}

/* Quantises one block of LANES rows, and writes its words and scales in the packed layout. */
static void pack_block(const vf x[BLOCK], int type, uint32_t *words, uint16_t *scales) {
    block_fit best;
    if (type != WEIGHTS_BF16) {
        best = fit_block(x, type);
        vf_store_f16(scales, best.scale);
    }
    for (int line = 0; line < block_lines(type); line++) {
        vu word;
        if (type == WEIGHTS_BF16)
            word = round_to_bf16(x[2 * line]) | round_to_bf16(x[2 * line + 1]) << 16;
        else if (type == WEIGHTS_Q8)
            word = pack_four_levels(best.levels + 4 * line, 128);
        else
            word = pack_four_levels(best.levels + 8 * line, 8) |
                   pack_four_levels(best.levels + 8 * line + 4, 8) << 4;
        memcpy(words + line * PANEL, &word, sizeof word);
    }
}

/* Packs a row-major float matrix. `rows` must be a multiple of PANEL, and `columns` of BLOCK. */
EXPORT void lw_pack(const float *source, int rows, int columns, int type, uint32_t *words,
                    uint16_t *scales) {
    const size_t blocks = columns / BLOCK;
    for (int row = 0; row < rows; row += LANES)
        for (size_t b = 0; b < blocks; b++) {
            vf x[BLOCK];
            for (int lane = 0; lane < LANES; lane++)
                for (int i = 0; i < BLOCK; i++)
                    x[i][lane] = source[(size_t)(row + lane) * columns + b * BLOCK + i];
            const size_t at = row / PANEL * blocks + b;
            pack_block(x, type, words + at * block_lines(type) * PANEL + row % PANEL,
                       type == WEIGHTS_BF16 ? NULL : scales + at * PANEL + row % PANEL);
        }
}

void unpack_row(const matrix *m, int row, float *out) {
    const size_t blocks = m->columns / BLOCK;
    for (size_t b = 0; b < blocks; b++, out += BLOCK) {
        const size_t at = row / PANEL * blocks + b;
        const uint32_t *words = m->words + at * block_lines(m->type) * PANEL + row % PANEL;
        if (m->type == WEIGHTS_BF16) {
            for (int i = 0; i < BLOCK; i++) {
                const uint32_t bits = words[i / 2 * PANEL] >> i % 2 * 16 << 16;
                memcpy(out + i, &bits, sizeof bits);
            }
            continue;
        }
        const float scale = vf_load_f16((uint16_t[LANES]){m->scales[at * PANEL + row % PANEL]})[0];
        for (int i = 0; i < BLOCK; i++) {
            const int level =
                m->type == WEIGHTS_Q8
                    ? (int)(words[i / 4 * PANEL] >> i % 4 * 8 & 0xff) - 128
                    : (int)(words[i / 8 * PANEL] >> (i % 4 * 8 + i / 4 % 2 * 4) & 0xf) - 8;
            out[i] = (float)level * scale * m->gains[b * BLOCK + i];
        }
    }
}
