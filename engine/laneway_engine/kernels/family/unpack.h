/* These kernels unpack a chunk of any quantised type into the one form that is multiplied. */
#pragma once

#include "sums.h"

/* An unpacked chunk has a byte for each code, and float scales. It stays in the first-level cache
 * while all the tokens use it. */
typedef struct {
    _Alignas(64) uint32_t quads[CHUNK_BLOCKS * BLOCK_QUADS][STRIP];
    float scales[MAX_CHUNK_GROUPS][STRIP];
    float added[MAX_CHUNK_GROUPS][STRIP]; /* to each weight: its minimum, negated */
} unpacked_chunk;

/* Returns whether a format's codes are multiplied where they lie, with no unpacking. */
INLINE bool is_multiplied_in_place(const weight_format f) { return f.bits == 8 && Q8_OFFSET; }

/* Returns a quad's bits from a plane of `bits` bits, moved up to bit `first` of each byte. */
INLINE vu load_plane(const uint32_t *words, int quad, const int first, const int bits) {
    const vu word = vu_load(words + quad * bits / 8 * STRIP);
    const int shift = quad * bits % 8 - first;
    return (shift < 0 ? word << -shift : word >> shift) & 0x01010101u * ((1u << bits) - 1) << first;
}

/* Returns one quad of a block, for each of LANES rows, as the bytes that are multiplied. */
INLINE vu load_quad(const uint32_t *words, int quad, const weight_format f) {
    const int low = low_plane_bits(f.bits);
    vu codes = load_plane(words, quad, 0, low);
    if (f.bits > low)
        codes |= load_plane(words + low * STRIP, quad, low, f.bits - low);
    if (f.table) {
        byte_table table;
        memcpy(&table, CODE_TABLES[f.table], sizeof table);
        return look_up_bytes(table + (uint8_t)byte_offset(f), codes);
    }
    return f.bits == 8 && !Q8_OFFSET ? codes ^ 0x80808080 : codes;
}

/* Returns LANES of a chunk's scales or minimums from `index` on, given their rows' `factor`. */
INLINE vf load_scales(const char *array, int index, vf factor, const scale_kind kind) {
    if (kind == SCALE_F16)
        return vf_load_f16((const uint16_t *)array + index);
    const vi bytes = vi_load_i8((const int8_t *)array + index);
    return kind == SCALE_BYTE ? vf_from_ints(bytes) * factor : (vf)((bytes & 0xff) << 23) * 0.5f;
}

/* Unpacks the scales and minimums of a chunk that has `blocks` blocks. */
INLINE void unpack_scales(const char *chunk, int blocks, unpacked_chunk *out,
                          const weight_format f) {
    const chunk_layout at = lay_out_chunk(f, blocks);
    const uint16_t *factors = (const uint16_t *)(chunk + at.factors);
    for (int row = 0; row < STRIP; row += LANES) {
        vf factor = {0}, added_factor = {0};
        if (f.scales == SCALE_BYTE)
            factor = vf_load_f16(factors + row);
        if (f.scales == SCALE_BYTE && f.has_minimums)
            added_factor = -vf_load_f16(factors + STRIP + row);
        for (int g = 0; g < blocks * (BLOCK / f.group); g++) {
            const vf scale = load_scales(chunk + at.scales, g * STRIP + row, factor, f.scales);
            vf_store(&out->scales[g][row], scale);
            if (!f.has_minimums)
                continue;
            vf added = load_scales(chunk + at.minimums, g * STRIP + row, added_factor, f.scales);
            if (f.scales == SCALE_F16)
                added = -added;
            if (byte_offset(f))
                added = vf_fma(scale, vf_splat((float)byte_offset(f)), added);
            vf_store(&out->added[g][row], added);
        }
    }
}

/* Unpacks a chunk that has `blocks` blocks, prefetching as it goes. */
INLINE void unpack_chunk(const char *chunk, int blocks, unpacked_chunk *out, lookahead *ahead,
                         const weight_format f) {
    for (int b = 0; b < blocks && !is_multiplied_in_place(f); b++)
        UNROLL for (int row = 0; row < STRIP; row += LANES) {
            const uint32_t *words = (const uint32_t *)chunk + b * f.bits * STRIP + row;
            vu quads[BLOCK_QUADS];
            if (row % 16 == 0)
                look_ahead(ahead);
            UNROLL for (int q = 0; q < BLOCK_QUADS; q++) quads[q] = load_quad(words, q, f);
            UNROLL for (int q = 0; q < BLOCK_QUADS; q++)
                vf_store((float *)&out->quads[b * BLOCK_QUADS + q][row], (vf)quads[q]);
        }
    unpack_scales(chunk, blocks, out, f);
}
