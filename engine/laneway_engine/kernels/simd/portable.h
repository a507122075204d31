/* These vector primitives use no intrinsics, and run on any little-endian CPU. */
#pragma once

#define LANES 4
#define TILE_VECTORS 4
#define TILE_TOKENS 2
#define ATTENTION_VECTORS 2
#define SUMS_IN_HALVES 1
#define SCALES_IN_INTEGERS 0
#define Q8_OFFSET 128
#include "types.h"

typedef int16_t v_signed_halves __attribute__((vector_size(LANES * 4)));
typedef uint16_t v_f16 __attribute__((vector_size(LANES * 2)));

INLINE vf vf_fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf vf_max(vf a, vf b) { return vf_select(a > b, a, b); }
INLINE vf vf_min(vf a, vf b) { return vf_select(a < b, a, b); }

/* Rounds to the nearest integers. Adding 1.5 * 2^23 leaves them in the low bits of the mantissa. */
INLINE vi vf_round(vf v) { return (vi)((vu)(v + 0x1.8p23f) - 0x4b400000); }

/* Loads finite f16 values as floats. The two formats' exponents differ by 112. */
INLINE vf vf_load_f16(const uint16_t *from) {
    v_f16 halves;
    memcpy(&halves, from, sizeof halves);
    vu bits = __builtin_convertvector(halves, vu), magnitude = bits & 0x7fff;
    vf normal = (vf)((magnitude << 13) + (112 << 23)),
       small = vf_from_ints((vi)magnitude) * 0x1p-24f;
    return (vf)((vu)vf_select((vi)magnitude < 0x400, small, normal) | (bits & 0x8000) << 16);
}

/* Stores finite floats as the nearest f16 values. */
INLINE void vf_store_f16(uint16_t *to, vf v) {
    vu magnitude = (vu)vf_abs(v);
    vu normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    vi small = vf_round(vf_abs(v) * 0x1p24f);
    vu bits = (vu)vf_select(vf_abs(v) < 0x1p-14f, (vf)small, (vf)normal) | ((vu)v >> 16 & 0x8000);
    v_f16 halves = __builtin_convertvector(bits, v_f16);
    memcpy(to, &halves, sizeof halves);
}

/* Loads LANES signed bytes, one into each vector lane. */
INLINE vi vi_load_i8(const int8_t *from) { return (vi){from[0], from[1], from[2], from[3]}; }

/* Replaces each byte of `codes`, which must be below 16, with its entry in `table`. */
INLINE vu look_up_bytes(byte_table table, vu codes) {
    byte_table bytes = (byte_table)codes;
    for (int i = 0; i < 16; i++)
        bytes[i] = table[bytes[i]];
    return (vu)bytes;
}

/* Stores a block's 32 integers as signed bytes. */
INLINE void store_block_i8(int8_t *to, const vi v[8]) {
    for (int i = 0; i < BLOCK; i++)
        to[i] = (int8_t)v[i / LANES][i % LANES];
}

/* Adds to each vector lane the products of its four weights and four inputs, in two 16-bit
 * halves. */
INLINE vi add_dot_products(vi sum, vu weights, vi inputs) {
    v_halves w = (v_halves)weights;
    v_halves even = (v_halves)((v_signed_halves)((v_halves)inputs << 8) >> 8);
    v_halves odd = (v_halves)((v_signed_halves)inputs >> 8);
    return (vi)((v_halves)sum + (w & 0xff) * even + (w >> 8) * odd);
}
/* Returns the sum of each vector lane's two 16-bit halves, times the factor that stands in both
 * halves of `factors`. */
INLINE vi join_halves(vi sum, vi factors) {
    return (((vi)((vu)sum << 16) >> 16) + (sum >> 16)) * (factors >> 16);
}

/* Adds to each vector lane the products of its two 16-bit integers in `a` and in `b`. */
INLINE vi add_pair_products(vi sum, vi a, vi b) {
    const vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16);
    return (vi)((vu)sum + (vu)low + (vu)((a >> 16) * (b >> 16)));
}

/* Stores two vectors' integers, which must fit, in 16 bits each. */
INLINE void store_i16(int16_t *to, vi first, vi second) {
    const v_f16 halves[] = {__builtin_convertvector(first, v_f16),
                            __builtin_convertvector(second, v_f16)};
    memcpy(to, halves, sizeof halves);
}
