/* Stands in for the compiler's header, so that every x86 family runs on any x86-64 CPU.
 * The arithmetic is SIMDe's. It lacks four conversions, which are done as two 256-bit halves. */
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

/* Debian 12's SIMDe gives this alias four parameters. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define __asm__(...) /* a hint that names a register which this CPU may lack */

typedef union {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
} halves_of_512;

typedef union {
    __m256i whole;
    __m128i halves[2];
} halves_of_256;

static inline __m512i _mm512_cvtps_epi32(__m512 v) {
    halves_of_512 x = {.floats = v};
    for (int i = 0; i < 2; i++)
        x.integer_halves[i] = _mm256_cvtps_epi32(x.float_halves[i]);
    return x.integers;
}

static inline __m512 _mm512_cvtph_ps(__m256i v) {
    halves_of_256 in = {.whole = v};
    halves_of_512 out;
    for (int i = 0; i < 2; i++)
        out.float_halves[i] = _mm256_cvtph_ps(in.halves[i]);
    return out.floats;
}

static inline __m256i _mm512_cvtps_ph(__m512 v, int rounding) {
    halves_of_512 in = {.floats = v};
    halves_of_256 out;
    for (int i = 0; i < 2; i++)
        out.halves[i] = _mm256_cvtps_ph(in.float_halves[i], rounding);
    return out.whole;
}

static inline __m512i _mm512_cvtepi8_epi32(__m128i v) {
    halves_of_512 out;
    out.integer_halves[0] = _mm256_cvtepi8_epi32(v);
    out.integer_halves[1] = _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(v, v));
    return out.integers;
}

/* It lacks VNNI's products of 16-bit pairs too, and AVX-VNNI's own names. */
#define _mm512_dpwssd_epi32(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
