/* These vector primitives are for AVX-512 with VNNI. */
#pragma once

#define TILE_VECTORS 2
#define TILE_TOKENS 6
#define ATTENTION_VECTORS 2
#define SUMS_IN_HALVES 0
#define SCALES_IN_INTEGERS 0
#define NEAR_BYTES 4096 /* as measured on Zen 5 */
#define NEAR_BYTES_Q8 3072
#include "zmm.h"

/* Adds to each vector lane the dot product of its four weights and four inputs. */
INLINE vi add_dot_products(vi sum, vu weights, vi inputs) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
}

/* Adds to each vector lane the products of its two 16-bit integers in `a` and in `b`. */
INLINE vi add_pair_products(vi sum, vi a, vi b) {
    sum = (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
    __asm__("" : "+v"(sum)); /* stops GCC copying each sum to another register and back */
    return sum;
}
