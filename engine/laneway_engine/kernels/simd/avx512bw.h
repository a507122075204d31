/* These vector primitives are for AVX-512 without VNNI, which sums in halves as AVX2 does. */
#pragma once

#define TILE_VECTORS 2
#define TILE_TOKENS 4
#define ATTENTION_VECTORS 2
#define SUMS_IN_HALVES 1
#define SCALES_IN_INTEGERS 1
#include "zmm.h"

/* Adds to each vector lane the products of its four weights and four inputs, in two 16-bit
 * halves. */
INLINE vi add_dot_products(vi sum, vu weights, vi inputs) {
    sum =
        (vi)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
    __asm__("" : "+v"(sum)); /* stops the compiler regrouping the sums and spilling registers */
    return sum;
}
/* Returns the sum of each vector lane's two 16-bit halves, each times its half of `factors`. */
INLINE vi join_halves(vi sum, vi factors) {
    return (vi)_mm512_madd_epi16((__m512i)sum, (__m512i)factors);
}

/* Adds to each vector lane the products of its two 16-bit integers in `a` and in `b`. */
INLINE vi add_pair_products(vi sum, vi a, vi b) {
    sum = (vi)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b));
    __asm__("" : "+v"(sum));
    return sum;
}
