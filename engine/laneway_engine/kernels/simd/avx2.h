/* These vector primitives are for AVX2 with FMA and F16C. */
#pragma once

#include <immintrin.h>

#define LANES 8
#define TILE_VECTORS 2
#define TILE_TOKENS 4
#define ATTENTION_VECTORS 2
#define SUMS_IN_HALVES 1
#define SCALES_IN_INTEGERS 1
#define Q8_OFFSET 128
#include "types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vi vf_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
INLINE vf vf_load_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}
INLINE vi vi_load_i8(const int8_t *from) {
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}
INLINE void vf_store_f16(uint16_t *to, vf v) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* Replaces each byte of `codes`, which must be below 16, with its entry in `table`. */
INLINE vu look_up_bytes(byte_table table, vu codes) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)codes);
}

/* Stores a block's 32 integers as signed bytes. */
INLINE void store_block_i8(int8_t *to, const vi v[4]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                       _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(bytes, order));
}

/* Adds to each vector lane the products of its four weights and four inputs, in two 16-bit
 * halves. */
INLINE vi add_dot_products(vi sum, vu weights, vi inputs) {
    sum =
        (vi)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    __asm__("" : "+x"(sum)); /* stops the compiler regrouping the sums and spilling registers */
    return sum;
}
/* Returns the sum of each vector lane's two 16-bit halves, each times its half of `factors`. */
INLINE vi join_halves(vi sum, vi factors) {
    return (vi)_mm256_madd_epi16((__m256i)sum, (__m256i)factors);
}
