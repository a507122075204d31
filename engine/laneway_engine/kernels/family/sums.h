/* These rules say how this kernel family adds up the integer products of each type of weights.
 *
 * The inputs' quantiser, the unpacking and the multiplication must all agree on them. */
#pragma once

#include "vector.h"

/* Returns whether a format's codes, after any table, use all the bits of a byte. */
INLINE bool fills_bytes(const weight_format f) { return f.offset == 128; }

/* Returns whether a group's products are added in two 16-bit halves.
 *
 * A half has 16 products of inputs up to 127, so weights up to 16 fit by their range alone, as do
 * weights up to 32 in groups of 16. Q8_0 fits by WEIGHT_NORM_LIMIT. IQ4's weights do neither. */
INLINE bool sums_in_halves(const weight_format f) { return SUMS_IN_HALVES && f.table != TABLE_IQ4; }

/* Returns how much the multiplied bytes exceed the weights that they stand for. The inputs' `start`
 * cancels that. Five-bit codes with a minimum are centred, so that their halves fit. */
INLINE int byte_offset(const weight_format f) {
    return fills_bytes(f) ? Q8_OFFSET : SUMS_IN_HALVES && f.bits == 5 ? 16 : f.offset;
}

/* Returns the type whose tiles also multiply this one, because the two are alike once unpacked. */
INLINE int multiplied_as(int type) {
    const weight_format f = FORMATS[type];
    if (f.group < BLOCK)
        return f.has_minimums ? Q2_K : Q6_K;
    if (f.has_minimums)
        return byte_offset(f) ? Q5_K : Q4_K;
    return sums_in_halves(f) != SUMS_IN_HALVES ? IQ4_NL : Q4_0;
}
