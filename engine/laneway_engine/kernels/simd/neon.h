/* These vector primitives are for AArch64 NEON with the dot product extension. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define TILE_VECTORS 4
#define TILE_TOKENS 4
#define ATTENTION_VECTORS 4
#define SUMS_IN_HALVES 0
#define SCALES_IN_INTEGERS 0
#define Q8_OFFSET 0 /* sdot takes signed weights */
#include "types.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_max(vf a, vf b) { return vmaxnmq_f32(a, b); }
INLINE vf vf_min(vf a, vf b) { return vminnmq_f32(a, b); }
INLINE vi vf_round(vf v) { return vcvtnq_s32_f32(v); }
INLINE vf vf_load_f16(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE vi vi_load_i8(const int8_t *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}
INLINE void vf_store_f16(uint16_t *to, vf v) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

/* Replaces each byte of `codes`, which must be below 16, with its entry in `table`. */
INLINE vu look_up_bytes(byte_table table, vu codes) {
    return (vu)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

/* Stores a block's 32 integers as signed bytes. */
INLINE void store_block_i8(int8_t *to, const vi v[8]) {
    for (int i = 0; i < 8; i += 2)
        vst1_s8(to + i * LANES, vmovn_s16(vcombine_s16(vmovn_s32(v[i]), vmovn_s32(v[i + 1]))));
}

/* Adds to each vector lane the dot product of its four weights and four inputs. */
INLINE vi add_dot_products(vi sum, vu weights, vi inputs) {
    return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
}

/* Adds to each vector lane the products of its two 16-bit integers in `a` and in `b`. */
INLINE vi add_pair_products(vi sum, vi a, vi b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vaddq_s32(sum,
                     vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

/* Stores two vectors' integers, which must fit, in 16 bits each. */
INLINE void store_i16(int16_t *to, vi first, vi second) {
    vst1q_s16(to, vuzp1q_s16((int16x8_t)first, (int16x8_t)second));
}
