/* These functions move a GGUF's quantised blocks into the packed layout. They keep every code of
 * six bits or fewer. Most blocks of Q8_0 exceed WEIGHT_NORM_LIMIT, and are rounded again.
 *
 * Each reader takes one stored block, and returns the address of the next. */
#include <string.h>

#include "pack.h"

enum { F16_SIGN = 0x8000, F16_EXPONENT = 0x7c00, ROWS_TOGETHER = 4 };

static uint16_t read_u16(const uint8_t *from) { return (uint16_t)(from[0] | from[1] << 8); }

/* Adds a plane of `bits` bits to `count` codes, from bit `first` of each code on.
 *
 * GGUF stores a plane in runs of `run` bytes. The lowest bits of those bytes belong to `run`
 * consecutive codes, their next bits to the codes after those, and so on. */
static inline const uint8_t *read_plane(const uint8_t *restrict from, uint8_t *restrict codes,
                                        int count, int first, int bits, int run) {
    for (const uint8_t *end = codes + count; codes < end; from += run)
        for (int shift = 0; shift < 8; shift += bits, codes += run)
            for (int i = 0; i < run; i++)
                codes[i] |= (from[i] >> shift & ((1 << bits) - 1)) << first;
    return from;
}

/* Reads block `b` of a row chunk, for a type whose stored blocks have 32 weights. */
static const uint8_t *read_small_block(const uint8_t *from, int type, row_chunk *to, int b) {
    const weight_format f = FORMATS[type];
    uint8_t *codes = to->codes + b * BLOCK;
    to->scales[b] = type == MXFP4 ? *from : read_u16(from);
    from += type == MXFP4 ? 1 : 2;
    if (f.has_minimums) { /* GGUF adds these, and the kernels subtract them */
        to->minimums[b] = read_u16(from) ^ F16_SIGN;
        from += 2;
    }
    if (type == Q8_0) {
        for (int i = 0; i < BLOCK; i++)
            codes[i] = from[i] ^ 0x80;
        return from + BLOCK;
    }
    if (f.bits == 5)
        from = read_plane(from, codes, BLOCK, 4, 1, 1);
    return read_plane(from, codes, BLOCK, 0, 4, 16);
}

static const uint8_t *read_q2_k(const uint8_t *from, row_chunk *to) {
    for (int g = 0; g < 16; g++) {
        to->scales[g] = from[g] & 15;
        to->minimums[g] = from[g] >> 4;
    }
    from = read_plane(from + 16, to->codes, CHUNK, 0, 2, 32);
    memcpy(to->factors, from, 4);
    return from + 4;
}

/* Stores six-bit scales, which GGUF keeps with 32 added. */
static void centre_scales(const uint8_t *stored, int count, row_chunk *to) {
    for (int g = 0; g < count; g++)
        to->scales[g] = (uint8_t)(stored[g] - 32);
}

static const uint8_t *read_q3_k(const uint8_t *from, row_chunk *to) {
    uint8_t scales[16] = {0};
    from = read_plane(from, to->codes, CHUNK, 2, 1, 32);
    from = read_plane(from, to->codes, CHUNK, 0, 2, 32);
    from = read_plane(from, scales, 16, 0, 4, 8);
    from = read_plane(from, scales, 16, 4, 2, 4);
    centre_scales(scales, 16, to);
    to->factors[0] = read_u16(from);
    return from + 2;
}

/* Reads a block of Q4_K or Q5_K. In its 12 bytes of scales, the first four scales and minimums have
 * the low six bits of a byte each. The others have a nibble, and the top of one of those bytes. */
static const uint8_t *read_q4_k_or_q5_k(const uint8_t *from, int type, row_chunk *to) {
    memcpy(to->factors, from, 4);
    from += 4;
    for (int g = 0; g < 4; g++) {
        const int scale = from[g], minimum = from[4 + g], nibbles = from[8 + g];
        to->scales[g] = scale & 63;
        to->minimums[g] = minimum & 63;
        to->scales[4 + g] = (nibbles & 15) | scale >> 6 << 4;
        to->minimums[4 + g] = nibbles >> 4 | minimum >> 6 << 4;
    }
    from += 12;
    if (type == Q5_K)
        from = read_plane(from, to->codes, CHUNK, 4, 1, 32);
    return read_plane(from, to->codes, CHUNK, 0, 4, 32);
}

static const uint8_t *read_q6_k(const uint8_t *from, row_chunk *to) {
    from = read_plane(from, to->codes, CHUNK, 0, 4, 64);
    from = read_plane(from, to->codes, CHUNK, 4, 2, 32);
    for (int g = 0; g < 16; g++)
        to->scales[g] = *from++;
    to->factors[0] = read_u16(from);
    return from + 2;
}

static const uint8_t *read_iq4_xs(const uint8_t *from, row_chunk *to) {
    uint8_t scales[8] = {0};
    to->factors[0] = read_u16(from);
    from = read_plane(from + 2, scales, 8, 4, 2, 1);
    from = read_plane(from, scales, 8, 0, 4, 1);
    centre_scales(scales, 8, to);
    return read_plane(from, to->codes, CHUNK, 0, 4, 16);
}

/* Reads the stored blocks that make up a row chunk of `blocks` blocks. */
static const uint8_t *read_row_chunk(const uint8_t *from, int type, int blocks, row_chunk *to) {
    memset(to, 0, sizeof *to);
    switch (type) {
    case Q2_K:
        return read_q2_k(from, to);
    case Q3_K:
        return read_q3_k(from, to);
    case Q4_K:
    case Q5_K:
        return read_q4_k_or_q5_k(from, type, to);
    case Q6_K:
        return read_q6_k(from, to);
    case IQ4_XS:
        return read_iq4_xs(from, to);
    }
    for (int b = 0; b < blocks; b++)
        from = read_small_block(from, type, to, b);
    return from;
}

static bool is_finite_f16(uint16_t bits) { return (bits & F16_EXPONENT) != F16_EXPONENT; }

/* Returns whether no scale, minimum or factor of a row chunk is NaN or infinite. */
static bool has_finite_scales(const row_chunk *chunk, scale_kind kind) {
    bool finite = is_finite_f16(chunk->factors[0]) && is_finite_f16(chunk->factors[1]);
    for (int b = 0; b < CHUNK_BLOCKS; b++)
        finite &= kind == SCALE_EXPONENT
                      ? chunk->scales[b] != 0xff
                      : is_finite_f16(chunk->scales[b]) && is_finite_f16(chunk->minimums[b]);
    return finite;
}

/* Packs rows of a GGUF's blocks, which lie `row_bytes` apart. `rows` must be a multiple of STRIP,
 * and `columns` of a stored block's weights. Returns false if a scale is NaN or infinite. */
EXPORT bool lw_repack(const uint8_t *source, size_t row_bytes, int rows, int columns, int type,
                      char *panels) {
    for (int row = 0; row < rows; row += ROWS_TOGETHER) {
        const uint8_t *next[ROWS_TOGETHER];
        row_chunk chunks[ROWS_TOGETHER];
        for (int r = 0; r < ROWS_TOGETHER; r++)
            next[r] = source + (row + r) * row_bytes;
        for (int column = 0; column < columns; column += CHUNK) {
            const int blocks = chunk_blocks(columns, column);
            for (int r = 0; r < ROWS_TOGETHER; r++) {
                next[r] = read_row_chunk(next[r], type, blocks, &chunks[r]);
                if (!has_finite_scales(&chunks[r], FORMATS[type].scales))
                    return false;
            }
            if (type == Q8_0)
                bound_q8_norms(chunks, blocks);
            for (int r = 0; r < ROWS_TOGETHER; r++)
                store_row_chunk(panels, type, columns, row + r, column, &chunks[r]);
        }
    }
    return true;
}
