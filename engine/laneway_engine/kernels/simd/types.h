/* These vector types have LANES lanes of 32 bits: `vf` of floats, `vi` of signed integers and `vu`
 * of unsigned ones. A kernel family's header sets LANES, then includes this. portable.h says what
 * each of a family's own primitives does. The header also sets these:
 *
 *   TILE_VECTORS, TILE_TOKENS  the shape of a matrix product's tile, whose sums fill the registers
 *   ATTENTION_VECTORS          the vectors of sums that attention keeps for each query
 *   SUMS_IN_HALVES             whether a lane's dot product is two 16-bit sums, and not one of 32
 *   SCALES_IN_INTEGERS         whether `join_halves` takes a different factor for each half
 *   Q8_OFFSET                  128 if a dot product's weights are unsigned bytes, and 0 if signed
 *   NEAR_BYTES, NEAR_BYTES_Q8  how far ahead to fetch weights that are used only once; optional
 *   MULTIPLIES_SQUARES         whether one instruction multiplies two rows by two tokens; optional
 */
#pragma once

#include <string.h>

#include "../kernels.h"

#ifndef NEAR_BYTES /* as measured on Skylake and Zen 3 */
#define NEAR_BYTES 1024
#define NEAR_BYTES_Q8 512
#endif
#ifndef MULTIPLIES_SQUARES
#define MULTIPLIES_SQUARES 0
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* given a count, it unrolls before inlining, and then keeps a tile in memory */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef uint16_t v_halves __attribute__((vector_size(LANES * 4)));
typedef uint8_t byte_table __attribute__((vector_size(16)));

INLINE vf vf_load(const float *from) {
    vf v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE vu vu_load(const uint32_t *from) {
    vu v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vf_store(float *to, vf v) { memcpy(to, &v, sizeof v); }
INLINE void vu_store(uint32_t *to, vu v) { memcpy(to, &v, sizeof v); }
INLINE vf vf_splat(float x) { return x - (vf){0}; }
INLINE vi vi_splat(int32_t x) { return x + (vi){0}; }
INLINE vf vf_from_ints(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf vf_abs(vf v) { return (vf)((vi)v & INT32_MAX); }
INLINE vf vf_select(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
