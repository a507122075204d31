/* This arithmetic builds on a kernel family's primitives, which the build names in SIMD_HEADER. */
#pragma once

#include <math.h>

#include SIMD_HEADER

#if LANES == 4
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define EACH_LANE(f, x) \
    f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), f(8, x), f(9, x), \
        f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#endif
#define PARTNER(lane, bit) (((lane) ^ (bit)) % LANES)
#define LANE_NUMBERS ((vi){EACH_LANE(PARTNER, 0)})

/* Lane i of the result is lane i ^ bit of v. */
#ifdef __clang__
#define SWAP(v, bit) __builtin_shufflevector(v, v, EACH_LANE(PARTNER, bit))
#else
#define SWAP(v, bit) __builtin_shuffle(v, (vi){EACH_LANE(PARTNER, bit)})
#endif

/* Combines the vector lanes that lie a multiple of four apart. */
#define FOLD_TO_FOUR(v, combine) \
    do { \
        if (LANES > 8) \
            v = combine(v, SWAP(v, 8)); \
        if (LANES > 4) \
            v = combine(v, SWAP(v, 4)); \
    } while (0)
#define ADD(a, b) ((a) + (b))

INLINE float vf_sum_lanes(vf v) {
    FOLD_TO_FOUR(v, ADD);
    v += SWAP(v, 2);
    return (v + SWAP(v, 1))[0];
}

INLINE float vf_max_lane(vf v) {
    FOLD_TO_FOUR(v, vf_max);
    v = vf_max(v, SWAP(v, 2));
    return vf_max(v, SWAP(v, 1))[0];
}

/* Returns e^x for x <= 0, to about 3 parts in 10^7. Below -60 it is exactly 0, so that masked
 * positions add nothing and no later product is subnormal. */
INLINE vf vf_exp(vf x) {
    vi live = x > -60.0f;
    vi power = vf_round(x * 1.44269504f);
    vf n = vf_from_ints(power);
    vf r =
        vf_fma(n, vf_splat(2.12194440e-4f), vf_fma(n, vf_splat(-0.693359375f), x)); /* x - n ln 2 */
    vf series = vf_fma(r, vf_splat(1.0f / 720), vf_splat(1.0f / 120));
    series = vf_fma(r, series, vf_splat(1.0f / 24));
    series = vf_fma(r, series, vf_splat(1.0f / 6));
    series = vf_fma(r, series, vf_splat(0.5f));
    series = vf_fma(r, series, vf_splat(1.0f));
    series = vf_fma(r, series, vf_splat(1.0f));
    return (vf)(((vu)series + ((vu)power << 23)) & (vu)live);
}

/* A lookahead lets a loop prefetch the memory that it will need next, a few cache lines each
 * turn. */
typedef struct {
    const char *next;
    int lines;
} lookahead;

/* Prefetches the next `lines` cache lines, and moves past them. */
INLINE void look_ahead(lookahead *ahead) {
    for (int i = 0; i < ahead->lines; i++, ahead->next += 64)
        __builtin_prefetch(ahead->next);
}
