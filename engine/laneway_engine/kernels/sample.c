/* These functions make the sampler's passes over a whole row of logits. */
#include <math.h>

#include "simd/portable.h"

/* Tells whether index `a` ranks below index `b` by value. Of two equal values the earlier ranks
 * higher, so the order is total. */
static bool ranks_below(const float *values, int32_t a, int32_t b) {
    return values[a] < values[b] || (values[a] == values[b] && a > b);
}

/* Puts `item` at index `at` or below it, in a heap that has its lowest-ranked item on top. */
static void sift_down(const float *values, int32_t *heap, int size, int at, int32_t item) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && ranks_below(values, heap[child + 1], heap[child]);
        if (!ranks_below(values, heap[child], item))
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

/* Tells whether any of BLOCK values is greater than `floor`. */
static bool any_above(const float values[BLOCK], float floor) {
    vi above = {0};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) above |= vf_load(values + i) > floor;
    return above[0] | above[1] | above[2] | above[3];
}

/* Fills `heap` with the indices of the `k` largest of `count` values, largest first. The caller
 * ensures that 1 <= k <= count. */
EXPORT void lw_largest(const float *values, int count, int k, int32_t *heap) {
    for (int i = k - 1; i >= 0; i--)
        sift_down(values, heap, k, i, i);
    for (int first = k; first < count; first += BLOCK) {
        if (first + BLOCK <= count && !any_above(values + first, values[heap[0]]))
            continue;
        for (int i = first; i < MIN(first + BLOCK, count); i++)
            if (values[i] > values[heap[0]])
                sift_down(values, heap, k, 0, i);
    }
    for (int size = k - 1; size > 0; size--) {
        const int32_t lowest = heap[0];
        sift_down(values, heap, size, 0, heap[size]);
        heap[size] = lowest;
    }
}

/* Returns a token's random number in (0, 1) for the draw `key`, by SplitMix64's mixing. */
static double uniform_of(uint64_t key, int32_t token) {
    uint64_t bits = key + ((uint64_t)token + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return ((double)(int64_t)((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52;
}

/* Returns the token that wins a race, in which each takes an exponentially distributed time divided
 * by its weight. So a token wins in proportion to its weight, and similar weights have the same
 * winner. `tokens` may be NULL for 0, 1, 2 and so on. */
static int32_t run_race(const float *weights, const int32_t *tokens, int count, uint64_t key) {
    int32_t winner = tokens ? tokens[0] : 0;
    double best = INFINITY;
    for (int i = 0; i < count; i++) {
        if (!(weights[i] > 0))
            continue;
        const int32_t token = tokens ? tokens[i] : i;
        const double uniform = uniform_of(key, token), to_beat = best * weights[i];
        if (uniform < to_beat && -log1p(-uniform) < to_beat) /* the first spares most logarithms */
            winner = token, best = -log1p(-uniform) / weights[i];
    }
    return winner;
}

/* Copies the logits of allowed tokens to `out`, and gives any other token minus infinity. Token t
 * is allowed if bit t % 8 of byte t / 8 is set. */
EXPORT void lw_mask(float *out, const float *values, const uint8_t *allowed, int count) {
    const vi bits = {1, 2, 4, 8};
    int t = 0;
    for (; t + LANES <= count; t += LANES)
        vf_store(out + t, vf_select((vi_splat(allowed[t / 8] >> t % 8) & bits) != 0,
                                    vf_load(values + t), vf_splat(-INFINITY)));
    for (; t < count; t++)
        out[t] = allowed[t / 8] >> t % 8 & 1 ? values[t] : -INFINITY;
}

/* Returns a token drawn from the softmax of the `k` largest values times `scale`, or of all values
 * if `k` is 0. `tokens` has each value's token, or is NULL if that is its index. `key` is the
 * draw's random number. `scratch` needs room for 2 * `k` words, or for `count` if `k` is 0. */
EXPORT int lw_draw(const family *f, const float *values, const int32_t *tokens, int count, int k,
                   float scale, uint64_t key, float *scratch) {
    if (k) {
        int32_t *kept = (int32_t *)scratch + k;
        lw_largest(values, count, k, kept);
        for (int i = 0; i < k; i++) {
            scratch[i] = values[kept[i]];
            kept[i] = tokens ? tokens[kept[i]] : kept[i];
        }
        values = scratch, tokens = kept, count = k;
    }
    float peak;
    f->exponentiate(scratch, values, count, scale, &peak);
    return run_race(scratch, tokens, count, key);
}

/* Calls the kernel family's `exponentiate`, which gives a softmax's weights and their sum. */
EXPORT double lw_exponentiate(const family *f, float *out, const float *in, int count, float scale,
                              float *peak) {
    return f->exponentiate(out, in, count, scale, peak);
}
