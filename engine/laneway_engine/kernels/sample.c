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

/* Returns the first index at which the running sum of weights passes `target`. An index of weight 0
 * is never chosen. */
static int pick_by_weight(const float *weights, int count, double target) {
    int last = 0;
    for (int i = 0; i < count && target >= 0; i++) {
        target -= weights[i];
        last = weights[i] > 0 ? i : last;
    }
    return last;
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

/* Returns an index drawn from the softmax of the `k` largest values times `scale`, or of all values
 * if `k` is 0. `chance` is a random number in [0, 1). `scratch` needs room for 2 * `k` words, or
 * for `count` if `k` is 0. */
EXPORT int lw_draw(const family *f, const float *values, int count, int k, float scale,
                   double chance, float *scratch) {
    int32_t *kept = (int32_t *)scratch + k;
    if (k) {
        lw_largest(values, count, k, kept);
        for (int i = 0; i < k; i++)
            scratch[i] = values[kept[i]];
        values = scratch, count = k;
    }
    float peak;
    const double total = f->exponentiate(scratch, values, count, scale, &peak);
    const int index = pick_by_weight(scratch, count, chance * total);
    return k ? kept[index] : index;
}

/* Calls the kernel family's `exponentiate`, which gives a softmax's weights and their sum. */
EXPORT double lw_exponentiate(const family *f, float *out, const float *in, int count, float scale,
                              float *peak) {
    return f->exponentiate(out, in, count, scale, peak);
}
