/* These functions round float weights to a packed type.
 *
 * Every kernel family uses this one portable copy, so a packed file is the same on every machine.
 * Each vector lane works on one output row. */
#include <math.h>

#include "pack.h"
#include "simd/portable.h"

enum { Q8_TRIALS = 8, K_TRIALS = 12, LARGEST_BYTE_SCALE = 127 };

/* A fit is a scale and a minimum for a group of weights, and the squared error that they give. */
typedef struct {
    vf scale, minimum, error;
} fit;

/* Returns the nearest values that a finite f16 can hold, still as floats. */
static vf round_to_f16(vf v) {
    uint16_t halves[LANES];
    vf_store_f16(halves, vf_min(vf_max(v, vf_splat(-65504)), vf_splat(65504)));
    return vf_load_f16(halves);
}

static vf divide_or_zero(vf a, vf b) { return vf_select(vf_abs(b) > 1e-30f, a / b, (vf){0}); }

/* Returns the nearest integers from `low` to `high`, still as floats. */
static vf round_within(vf v, int low, int high) {
    return vf_from_ints(vf_round(vf_min(vf_max(v, vf_splat((float)low)), vf_splat((float)high))));
}

/* Returns the one of `count` values that has the largest magnitude. */
static vf find_extreme(const vf *x, int count) {
    vf extreme = {0};
    for (int i = 0; i < count; i++)
        extreme = vf_select(vf_abs(x[i]) > vf_abs(extreme), x[i], extreme);
    return extreme;
}

/* Returns the larger squared norm of a block's two halves; see WEIGHT_NORM_LIMIT. */
static vf half_norm_squared(const vf x[BLOCK]) {
    vf halves[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < BLOCK; i++) halves[i / 2 % 2] += x[i] * x[i];
    return vf_max(halves[0], halves[1]);
}

static vi is_within_norm_limit(const vf levels[BLOCK]) {
    return half_norm_squared(levels) <= (float)(WEIGHT_NORM_LIMIT * WEIGHT_NORM_LIMIT);
}

/* Rounds block `b` of the rows that are `chosen` to Q8_0, with the step that gives the least error
 * within WEIGHT_NORM_LIMIT. */
static void round_q8_block(const vf x[BLOCK], vi chosen, row_chunk rows[LANES], int b) {
    vf norm = half_norm_squared(x), best_levels[BLOCK] = {{0}};
    for (int lane = 0; lane < LANES; lane++)
        norm[lane] = sqrtf(norm[lane]);
    const vf finest = vf_max(vf_abs(find_extreme(x, BLOCK)) / 127, norm / (float)WEIGHT_NORM_LIMIT);
    fit best = {.error = vf_splat(INFINITY)};
    for (int trial = 0; trial < Q8_TRIALS; trial++) { /* all but the first two are sure to fit */
        const vf inverse = divide_or_zero(vf_splat(1), finest * (1 + 0.006f * (float)trial));
        vf levels[BLOCK], cross = {0}, squares = {0}, error = {0};
        for (int i = 0; i < BLOCK; i++) {
            levels[i] = round_within(x[i] * inverse, -127, 127);
            cross += levels[i] * x[i];
            squares += levels[i] * levels[i];
        }
        const vf scale = round_to_f16(divide_or_zero(cross, squares));
        for (int i = 0; i < BLOCK; i++)
            error += (levels[i] * scale - x[i]) * (levels[i] * scale - x[i]);
        const vi better = (error < best.error) & is_within_norm_limit(levels);
        for (int i = 0; i < BLOCK; i++)
            best_levels[i] = vf_select(better, levels[i], best_levels[i]);
        best.scale = vf_select(better, scale, best.scale);
        best.error = vf_select(better, error, best.error);
    }
    uint16_t scales[LANES];
    vf_store_f16(scales, best.scale);
    for (int lane = 0; lane < LANES; lane++) {
        if (!chosen[lane])
            continue;
        rows[lane].scales[b] = scales[lane];
        for (int i = 0; i < BLOCK; i++)
            rows[lane].codes[b * BLOCK + i] = (uint8_t)(best_levels[i][lane] + 128);
    }
}

void bound_q8_norms(row_chunk rows[LANES], int blocks) {
    for (int b = 0; b < blocks; b++) {
        vf x[BLOCK];
        uint16_t scales[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            scales[lane] = rows[lane].scales[b];
            for (int i = 0; i < BLOCK; i++)
                x[i][lane] = (float)(rows[lane].codes[b * BLOCK + i] - 128);
        }
        const vi too_large = ~is_within_norm_limit(x);
        for (int i = 0; i < BLOCK; i++)
            x[i] *= vf_load_f16(scales);
        round_q8_block(x, too_large, rows, b);
    }
}

/* Returns the level of a weight, which is its code less the format's offset. */
static vf nearest_level(vf x, vf inverse_scale, vf minimum, const weight_format f) {
    return round_within((x + minimum) * inverse_scale, -f.offset, (1 << f.bits) - 1 - f.offset);
}

/* Rounds a group with a trial scale and minimum, and returns the least-squares fit to the levels
 * that they give. */
static fit refit(const vf *x, vf scale, vf minimum, const weight_format f) {
    const vf inverse = divide_or_zero(vf_splat(1), scale);
    vf levels = {0}, squares = {0}, cross = {0}, values = {0}, energy = {0};
    for (int i = 0; i < f.group; i++) {
        const vf level = nearest_level(x[i], inverse, minimum, f);
        levels += level;
        squares += level * level;
        cross += level * x[i];
        values += x[i];
        energy += x[i] * x[i];
    }
    const float share = f.has_minimums ? 1 / (float)f.group : 0; /* a minimum takes the means out */
    cross -= levels * values * share;
    scale = divide_or_zero(cross, squares - levels * levels * share);
    return (fit){scale, (scale * levels - values) * share,
                 energy - values * values * share - scale * cross};
}

/* Returns the scale and minimum that give a group the least error, among several trials. */
static fit fit_group(const vf *x, const weight_format f) {
    vf low = x[0], high = x[0];
    for (int i = 1; i < f.group; i++) {
        low = vf_min(low, x[i]);
        high = vf_max(high, x[i]);
    }
    const vf extreme = find_extreme(x, f.group);
    const float top = (float)((1 << f.bits) - 1);
    fit best = {.error = vf_splat(INFINITY)};
    for (int trial = 0; trial < K_TRIALS; trial++) {
        const float stretch = ((float)trial - K_TRIALS / 2) * (2.0f / K_TRIALS); /* in levels */
        fit next;
        if (f.has_minimums) {
            const vf scale = (high - low) / (top + stretch);
            next = refit(x, scale, (scale * top - high - low) / 2, f);
            next = refit(x, next.scale, next.minimum, f);
        } else { /* the extreme takes the negative side, which has one more level */
            next = refit(x, extreme / (1.0f - 2 * stretch - (float)f.offset), (vf){0}, f);
        }
        const vi better = next.error < best.error;
        best = (fit){vf_select(better, next.scale, best.scale),
                     vf_select(better, next.minimum, best.minimum),
                     vf_select(better, next.error, best.error)};
    }
    return best;
}

/* Rounds a chunk's scales, or its `minimums`, to signed bytes times one factor for each row. They
 * are stored in the row chunks, and `values` become what they stand for. */
static void round_to_bytes(vf *values, int groups, row_chunk rows[LANES], bool minimums) {
    const vf largest = vf_abs(find_extreme(values, groups));
    /* The last term rounds up, since a small factor is a subnormal f16 and has few bits. */
    const vf factor = round_to_f16(largest / (float)LARGEST_BYTE_SCALE + 0x1p-25f);
    uint16_t bits[LANES];
    vf_store_f16(bits, factor);
    for (int g = 0; g < groups; g++) {
        const vf bytes = round_within(divide_or_zero(values[g], factor), -LARGEST_BYTE_SCALE,
                                      LARGEST_BYTE_SCALE);
        values[g] = bytes * factor;
        for (int lane = 0; lane < LANES; lane++)
            (minimums ? rows[lane].minimums : rows[lane].scales)[g] = (uint8_t)(int)bytes[lane];
    }
    for (int lane = 0; lane < LANES; lane++)
        rows[lane].factors[minimums] = bits[lane];
}

/* Rounds a chunk of LANES rows to a type whose scales are bytes, such as Q4_K. */
static void round_k_chunk(const vf *x, int blocks, const weight_format f, row_chunk rows[LANES]) {
    const int groups = blocks * BLOCK / f.group;
    vf scales[MAX_CHUNK_GROUPS] = {{0}}, minimums[MAX_CHUNK_GROUPS] = {{0}};
    for (int g = 0; g < groups; g++) {
        const fit best = fit_group(x + g * f.group, f);
        scales[g] = best.scale;
        minimums[g] = best.minimum;
    }
    round_to_bytes(scales, groups, rows, false);
    round_to_bytes(minimums, groups, rows, true);
    for (int g = 0; g < groups; g++) {
        const vf inverse = divide_or_zero(vf_splat(1), scales[g]);
        for (int i = g * f.group; i < (g + 1) * f.group; i++) {
            const vi codes = vf_round(nearest_level(x[i], inverse, minimums[g], f)) + f.offset;
            for (int lane = 0; lane < LANES; lane++)
                rows[lane].codes[i] = (uint8_t)codes[lane];
        }
    }
}

/* Returns the bits of the nearest bf16 values. Ties go to even. */
static vu round_to_bf16(vf v) { return ((vu)v + 0x7fff + ((vu)v >> 16 & 1)) >> 16; }

/* Writes `count` columns of LANES rows into a chunk of a float type, from its `row` on. */
static void store_floats(const vf *x, int count, int type, char *chunk, int row) {
    for (int i = 0; i < count; i++)
        if (type == F32) {
            vf_store((float *)chunk + i * PANEL + row, x[i]);
        } else if (type == F16) {
            vf_store_f16((uint16_t *)chunk + i * PANEL + row, x[i]);
        } else if (i % 2) {
            const vu pair = round_to_bf16(x[i - 1]) | round_to_bf16(x[i]) << 16;
            memcpy((uint32_t *)chunk + i / 2 * PANEL + row, &pair, sizeof pair);
        }
}

/* Packs a row-major float matrix as a float type, Q8_0, or one of Q2_K to Q6_K. `rows` must be a
 * multiple of STRIP, and `columns` of BLOCK. */
EXPORT void lw_pack(const float *source, int rows, int columns, int type, char *panels) {
    for (int row = 0; row < rows; row += LANES)
        for (int column = 0; column < columns; column += CHUNK) {
            const int blocks = chunk_blocks(columns, column);
            vf x[CHUNK];
            for (int lane = 0; lane < LANES; lane++)
                for (int i = 0; i < blocks * BLOCK; i++)
                    x[i][lane] = source[(size_t)(row + lane) * columns + column + i];
            if (!is_quantised(type)) {
                store_floats(x, blocks * BLOCK, type,
                             panels + chunk_offset(type, columns, row, column), row % PANEL);
                continue;
            }
            row_chunk chunks[LANES];
            if (type == Q8_0)
                for (int b = 0; b < blocks; b++)
                    round_q8_block(x + b * BLOCK, vi_splat(-1), chunks, b);
            else
                round_k_chunk(x, blocks, FORMATS[type], chunks);
            for (int lane = 0; lane < LANES; lane++)
                store_row_chunk(panels, type, columns, row + lane, column, &chunks[lane]);
        }
}
