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

/* Returns whether a whole chunk's products are added up as integers.
 *
 * The instruction that joins the halves then multiplies by the weights' byte scales, and a block's
 * step must be a small multiple of its chunk's. That takes an eighth less time than floats do. */
INLINE bool scales_in_integers(const weight_format f) {
    return SCALES_IN_INTEGERS && f.scales == SCALE_BYTE && sums_in_halves(f);
}

/* Returns whether a token's sums are in multiples of its unit; see `input_chunk`. */
INLINE bool sums_in_units(const weight_format f) {
    return f.scales != SCALE_NONE && sums_in_halves(f) && !scales_in_integers(f);
}

/* Returns how much the multiplied bytes exceed the weights that they stand for. The inputs' `start`
 * cancels that. Five-bit codes with a minimum may be centred, so that their halves fit. */
INLINE int byte_offset(const weight_format f) {
    return fills_bytes(f) ? Q8_OFFSET : sums_in_units(f) && f.bits == 5 ? 16 : f.offset;
}

/* Returns whether a large batch gains by unpacking a format before it is multiplied. */
INLINE bool is_worth_unpacking(const weight_format f) {
    return f.bits < 8 || (f.bits == 8 && MULTIPLIES_SQUARES);
}

/* Returns whether a product of this many tokens unpacks each chunk once, before its tiles.
 *
 * With scales in integers, that also pairs the groups: each word then has two codes of one group
 * and two of the next, so that a half adds up a whole group and one instruction scales both. */
INLINE bool unpacks_first(const weight_format f, int tokens) {
    const int tiles =
        (f.bits > low_plane_bits(f.bits) ? 2 : 3) * (SUMS_IN_HALVES || MULTIPLIES_SQUARES ? 1 : 2);
    return is_worth_unpacking(f) && tokens >= tiles * TILE_TOKENS;
}

/* These join the low 16 bits of two words, or their high 16 bits, with those of `a` lowest. */
#define LOW_HALVES(a, b) (((a) & 0xffff) | (b) << 16)
#define HIGH_HALVES(a, b) ((a) >> 16 | ((b) & 0xffff0000))

/* Returns the type whose tiles also multiply this one, because the two are alike once unpacked. */
INLINE int multiplied_as(int type) {
    switch (type) {
    case Q5_0:
    case MXFP4:
        return Q4_0;
    case Q3_K:
        return Q6_K;
    case Q5_K:
        return SUMS_IN_HALVES && !SCALES_IN_INTEGERS ? Q5_K : Q4_K;
    case IQ4_XS:
        return IQ4_NL;
    }
    return type;
}
