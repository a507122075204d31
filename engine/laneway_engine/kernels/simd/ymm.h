/* Both AVX2 kernel families share these vector primitives, which also need FMA and F16C. */
#pragma once

#include <immintrin.h>

#define LANES 8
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

/* Stores two vectors' integers, which must fit, in 16 bits each. */
INLINE void store_i16(int16_t *to, vi first, vi second) {
    _mm256_storeu_si256(
        (__m256i *)to,
        _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xd8));
}
