/* These kernels each work on one token's row. */
#pragma once

#include "vector.h"

/* Computes the RMS norm of `in`, times `factor` and any `weight`, and writes or adds it to `out`.
 */
static void norm(float *out, const float *in, const float *weight, int width, float epsilon,
                 float factor, bool accumulate) {
    vf squares = {0};
    for (int i = 0; i < width; i += LANES)
        squares = vf_fma(vf_load(in + i), vf_load(in + i), squares);
    const float scale = factor / sqrtf(vf_sum_lanes(squares) / (float)width + epsilon);
    for (int i = 0; i < width; i += LANES) {
        vf normed = vf_load(in + i) * scale;
        if (weight)
            normed *= vf_load(weight + i);
        vf_store(out + i, accumulate ? vf_load(out + i) + normed : normed);
    }
}

/* Gives `in` a mean of 0 and a variance of 1, and writes it to `out`, times `weight` plus `bias`.
 */
static void layer_norm(float *out, const float *in, const float *weight, const float *bias,
                       int width, float epsilon) {
    vf sums = {0}, squares = {0};
    for (int i = 0; i < width; i += LANES)
        sums += vf_load(in + i);
    const float mean = vf_sum_lanes(sums) / (float)width;
    for (int i = 0; i < width; i += LANES)
        squares = vf_fma(vf_load(in + i) - mean, vf_load(in + i) - mean, squares);
    const float scale = 1 / sqrtf(vf_sum_lanes(squares) / (float)width + epsilon);
    for (int i = 0; i < width; i += LANES)
        vf_store(out + i,
                 vf_fma((vf_load(in + i) - mean) * scale, vf_load(weight + i), vf_load(bias + i)));
}

/* Returns x times the normal distribution's share below x, to within 2e-6.
 *
 * The share beyond |x| is 1 / (2 p^16) for a polynomial p: Abramowitz and Stegun, 7.1.28. */
INLINE vf exact_gelu(vf x) {
    const vf z = vf_min(vf_abs(x), vf_splat(8)) * 0.707106781f;
    vf p = vf_fma(z, vf_splat(0.0000430638f), vf_splat(0.0002765672f));
    p = vf_fma(z, p, vf_splat(0.0001520143f));
    p = vf_fma(z, p, vf_splat(0.0092705272f));
    p = vf_fma(z, p, vf_splat(0.0422820123f));
    p = vf_fma(z, p, vf_splat(0.0705230784f));
    p = vf_fma(z, p, vf_splat(1));
    UNROLL for (int i = 0; i < 4; i++) p *= p;
    return vf_max(vf_splat(0), x) - z * 0.707106781f / p;
}

/* Returns x * sigmoid(z). */
INLINE vf times_sigmoid(vf x, vf z) {
    const vf decay = vf_exp(-vf_abs(z));
    return vf_select(z < 0, x * decay, x) / (decay + 1);
}

/* Returns an activation of `x`, times `up`. GELU is as tanh approximates it. */
INLINE vf activated(vf x, vf up, const int kind, float scale, float limit) {
    const vf most = vf_splat(limit);
    switch (kind) {
    case ACTIVATION_SILU:
        return times_sigmoid(x, x) * up;
    case ACTIVATION_GELU:
        return times_sigmoid(x, x * (x * x * 0.0713548163f + 1.59576912f)) * up;
    case ACTIVATION_EXACT_GELU:
        return exact_gelu(x) * up;
    case ACTIVATION_SIGMOID:
        return times_sigmoid(up, x);
    case ACTIVATION_CLAMPED_SILU:
        x = vf_select(x > most, most, x);
        up = vf_select(up > most, most, vf_select(up < -most, -most, up));
        return times_sigmoid(x, x * scale) * (up + 1);
    case ACTIVATION_SOFT_CAP:
        return (times_sigmoid(2 * most, x * (2 / limit)) - most) * up;
    }
    return x * up;
}

/* Computes an activation of `in`, times any `up`. It may write up to a vector past `width`. */
static void activate(float *out, const float *in, const float *up, int width, int kind, float scale,
                     float limit) {
    UNROLL for (int each = ACTIVATION_NONE; each <= ACTIVATION_SOFT_CAP; each++) /* a loop each */
        for (int i = 0; each == kind && i < width; i += LANES)
            vf_store(out + i, activated(vf_load(in + i), up ? vf_load(up + i) : vf_splat(1), each,
                                        scale, limit));
}

/* Applies rope in place to the first `dims` of a head: dimension i turns with dimension
 * i + dims / 2. `cos_sin` holds the cosines, then the sines. */
static void rotate(float *restrict head, const float *restrict cos_sin, int dims) {
    const int half = dims / 2;
    for (int i = 0; i < half; i++) {
        const float a = head[i], b = head[half + i];
        head[i] = a * cos_sin[i] - b * cos_sin[half + i];
        head[half + i] = b * cos_sin[i] + a * cos_sin[half + i];
    }
}

/* Writes a softmax's weights, e^((in - peak) * scale), and returns their sum. The largest input
 * goes to `peak`. */
static double exponentiate(float *out, const float *in, int count, float scale, float *peak) {
    const int whole = count / LANES * LANES;
    vf tail = vf_splat(-INFINITY);
    memcpy(&tail, in + whole, (count - whole) * sizeof *in);
    vf peaks = tail;
    for (int i = 0; i < whole; i += LANES)
        peaks = vf_max(vf_load(in + i), peaks);
    const float highest = *peak = vf_max_lane(peaks);

    tail = vf_exp((tail - highest) * scale);
    memcpy(out + whole, &tail, (count - whole) * sizeof *out);
    double total = vf_sum_lanes(tail);
    for (int i = 0; i < whole;) { /* short float sums, so that a long tail of small terms counts */
        vf sum = {0};
        for (const int end = MIN(i + 256, whole); i < end; i += LANES) {
            const vf weights = vf_exp((vf_load(in + i) - highest) * scale);
            vf_store(out + i, weights);
            sum += weights;
        }
        total += vf_sum_lanes(sum);
    }
    return total;
}
