/* These kernels turn one query's scores, for one stretch of positions, into weights. The weights
 * are not yet divided by their total. */
#pragma once

#include "cache.h"

/* An exponential is a long chain of instructions, so this many vectors go through it side by side.
 */
enum { SIDE_BY_SIDE = 4, SCORES_AT_ONCE = SIDE_BY_SIDE * LANES };
#define EACH_SIDE(i) UNROLL for (int i = 0; i < SIDE_BY_SIDE; i++)

typedef float score_row[STRETCH];

/* Makes the scores outside [oldest, visible) minus infinity, up to `length` rounded up to
 * SCORES_AT_ONCE, and returns the highest that is left. */
INLINE float mask_scores(float *scores, int oldest, int visible, int length) {
    const int end = CEIL_DIV(length, SCORES_AT_ONCE) * SCORES_AT_ONCE;
    vf peaks = vf_splat(-INFINITY);
    visible = MIN(visible, length);
    for (int i = 0; i < MIN(oldest, length); i += LANES)
        vf_store(scores + i, vf_select(LANE_NUMBERS + i >= oldest, vf_load(scores + i), peaks));
    for (int i = MAX(visible, 0) / LANES * LANES; i < end; i += LANES)
        vf_store(scores + i, vf_select(LANE_NUMBERS + i < visible, vf_load(scores + i), peaks));
    for (int i = 0; i < end; i += 2 * LANES)
        peaks = vf_max(peaks, vf_max(vf_load(scores + i), vf_load(scores + i + LANES)));
    return vf_max_lane(peaks);
}

/* Turns masked scores into weights, and returns their total. */
static float weigh(float *scores, int length, float peak) {
    vf totals = {0};
    for (int i = 0; i < length; i += LANES) {
        const vf weights = vf_exp(vf_load(scores + i) - peak);
        vf_store(scores + i, weights);
        totals += weights;
    }
    return vf_sum_lanes(totals);
}

/* Replaces each x <= 0 with e^x, to 3 parts in 10^6, which is finer than q16's rounding. Below -60
 * the result means nothing. */
INLINE void exponentiate_roughly(vf x[SIDE_BY_SIDE]) {
    static const float TERMS[] = {0.00957010206f, 0.0559178632f, 0.240247448f, 0.693121814f,
                                  0.999999261f}; /* of 2^x within a half of 0 */
    vf shifted[SIDE_BY_SIDE], series[SIDE_BY_SIDE];
    /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the mantissa. */
    EACH_SIDE(i) {
        x[i] *= 1.44269504f;
        shifted[i] = x[i] + 0x1.8p23f;
    }
    EACH_SIDE(i) {
        x[i] -= shifted[i] - 0x1.8p23f;
        series[i] = vf_splat(TERMS[0]);
    }
    UNROLL for (int term = 1; term < 5; term++) {
        EACH_SIDE(i) { series[i] = vf_fma(series[i], x[i], vf_splat(TERMS[term])); }
    }
    EACH_SIDE(i) { x[i] = (vf)((vu)series[i] + ((vu)shifted[i] << 23)); }
}

/* Turns masked scores into weights times their values' `scales`, and returns the step to round
 * those to. The weights' own total goes to `total`. A masked position's scale may be anything. */
static float weigh_for_q16(float *scores, const float *scales, int length, float peak,
                           float *total) {
    vf totals = {0}, scaled_peaks = {0}, scaled_totals = {0};
    for (int at = 0; at < length; at += SCORES_AT_ONCE) {
        vf x[SIDE_BY_SIDE];
        vi live[SIDE_BY_SIDE];
        EACH_SIDE(i) {
            x[i] = vf_load(scores + at + i * LANES) - peak;
            live[i] = x[i] > -60.0f;
        }
        exponentiate_roughly(x);
        EACH_SIDE(i) {
            const vf weights = (vf)(live[i] & (vi)x[i]),
                     scaled = (vf)(live[i] & (vi)(weights * vf_load(scales + at + i * LANES)));
            vf_store(scores + at + i * LANES, scaled);
            totals += weights;
            scaled_peaks = vf_max(scaled_peaks, scaled);
            scaled_totals += scaled;
        }
    }
    *total = vf_sum_lanes(totals);
    return MAX(vf_max_lane(scaled_peaks) * (1.0f / INT16_MAX),
               vf_sum_lanes(scaled_totals) * (1.0f / Q16_WEIGHT_TOTAL));
}
