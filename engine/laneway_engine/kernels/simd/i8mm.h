/* These vector primitives are for AArch64 NEON with the 8-bit matrix multiplication extension. */
#pragma once

#define MULTIPLIES_SQUARES 1
#include "neon.h"

/* These interleave the low or the high halves of two vectors: by 32-bit words, or as wholes. */
INLINE vu zip_words(vu a, vu b, const bool high) {
    return high ? vzip2q_u32(a, b) : vzip1q_u32(a, b);
}
INLINE vi zip_halves(vi a, vi b, const bool high) {
    return (vi)(high ? vzip2q_s64((int64x2_t)a, (int64x2_t)b)
                     : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

/* Loads two quads of each of two tokens' inputs. */
INLINE vi load_token_pair(const int32_t *first, const int32_t *second) {
    return vcombine_s32(vld1_s32(first), vld1_s32(second));
}

/* Adds to a square of sums, [token][row], the dot products of two tokens' eight inputs with two
 * rows' eight weights. */
INLINE vi add_square(vi sums, vu weights, vi inputs) {
    return vmmlaq_s32(sums, (int8x16_t)inputs, (int8x16_t)weights);
}
