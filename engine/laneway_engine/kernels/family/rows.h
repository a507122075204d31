/* These kernels each work on one token's row. */
#pragma once

#include "vector.h"

/* Computes the RMS norm of `in` times `weight`, and writes it or adds it to `out`. */
static void norm(float *out, const float *in, const float *weight, int width, float epsilon,
                 bool accumulate) {
    vf squares = {0};
    for (int i = 0; i < width; i += LANES)
        squares = vf_fma(vf_load(in + i), vf_load(in + i), squares);
    const float scale = 1 / sqrtf(vf_sum_lanes(squares) / (float)width + epsilon);
    for (int i = 0; i < width; i += LANES) {
        const vf normed = vf_load(in + i) * scale * vf_load(weight + i);
        vf_store(out + i, accumulate ? vf_load(out + i) + normed : normed);
    }
}

/* Computes a gated activation, x * sigmoid(z) * up, where x is the gate. For SiLU z is x; for GELU,
 * as approximated by tanh, it is a cubic of x. */
static void gate(float *out, const float *gate, const float *up, int width, bool gelu) {
    for (int i = 0; i < width; i += LANES) {
        const vf x = vf_load(gate + i), z = gelu ? x * (x * x * 0.0713548163f + 1.59576912f) : x;
        const vf decay = vf_exp(-vf_abs(z));
        vf_store(out + i, vf_select(x < 0, x * decay, x) / (decay + 1) * vf_load(up + i));
    }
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
