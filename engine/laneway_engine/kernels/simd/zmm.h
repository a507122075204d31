/* Both AVX-512 kernel families share these vector primitives. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define Q8_OFFSET 128
#include "types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vi vf_round(vf v) { return (vi)_mm512_cvtps_epi32(v); }
INLINE vf vf_load_f16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}
INLINE vi vi_load_i8(const int8_t *from) {
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}
INLINE void vf_store_f16(uint16_t *to, vf v) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* Replaces each byte of `codes`, which must be below 16, with its entry in `table`. */
INLINE vu look_up_bytes(byte_table table, vu codes) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)codes);
}

/* Stores a block's 32 integers as signed bytes. */
INLINE void store_block_i8(int8_t *to, const vi v[2]) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtsepi32_epi8((__m512i)v[0]));
    _mm_storeu_si128((__m128i *)(to + LANES), _mm512_cvtsepi32_epi8((__m512i)v[1]));
}

/* Stores two vectors' integers, which must fit, in 16 bits each. */
INLINE void store_i16(int16_t *to, vi first, vi second) {
    const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
    _mm512_storeu_si512(
        to, _mm512_permutexvar_epi64(order, _mm512_packs_epi32((__m512i)first, (__m512i)second)));
}
