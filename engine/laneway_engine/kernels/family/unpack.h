/* These kernels unpack any quantised type into the one form that is multiplied: a byte for each
 * code, and float scales. A tile does so as it goes, unless a large batch does so once for all. */
#pragma once

#include "sums.h"

/* A packed chunk holds the addresses of a chunk's arrays. */
typedef struct {
    const uint16_t *factors;
    const char *scales, *minimums;
    const uint32_t *codes; /* or the values of a float type */
    int blocks;
} packed_chunk;

/* An unpacked chunk stays in the first-level cache while all the tokens use it. */
typedef struct {
    _Alignas(64) uint32_t quads[CHUNK_BLOCKS][BLOCK_QUADS][STRIP];
    float scales[MAX_CHUNK_GROUPS][STRIP];
    float minimums[MAX_CHUNK_GROUPS][STRIP];
} unpacked_chunk;

/* Returns a quad's bits from a plane of `bits` bits, moved up to bit `first` of each byte. */
INLINE vu unpack_plane(const uint32_t *words, int quad, const int first, const int bits) {
    const vu word = vu_load(words + quad * bits / 8 * STRIP);
    const int shift = quad * bits % 8 - first;
    return (shift < 0 ? word << -shift : word >> shift) & 0x01010101u * ((1u << bits) - 1) << first;
}

/* Returns one quad of a block for LANES rows from `row` on, as the bytes that are multiplied. */
INLINE vu unpack_quad(const packed_chunk *c, size_t block, int quad, int row,
                      const weight_format f) {
    const uint32_t *words = c->codes + block * f.bits * STRIP + row;
    const int low = low_plane_bits(f.bits);
    vu codes = unpack_plane(words, quad, 0, low);
    if (f.bits > low)
        codes |= unpack_plane(words + low * STRIP, quad, low, f.bits - low);
    if (f.table) {
        byte_table table;
        memcpy(&table, CODE_TABLES[f.table], sizeof table);
        return look_up_bytes(table + (uint8_t)byte_offset(f), codes);
    }
    return fills_bytes(f) && !byte_offset(f) ? codes ^ 0x80808080 : codes;
}

/* Returns LANES of a chunk's scales or minimums from `index` on. `factors` are those rows'. */
INLINE vf unpack_entries(const char *array, size_t index, const uint16_t *factors,
                         const scale_kind kind) {
    if (kind == SCALE_F16)
        return vf_load_f16((const uint16_t *)array + index);
    const vi bytes = vi_load_i8((const int8_t *)array + index);
    if (kind == SCALE_BYTE)
        return vf_from_ints(bytes) * vf_load_f16(factors);
    return (vf)((bytes & 0xff) << 23) * 0.5f;
}

/* Returns a group's scales for LANES rows from `row` on. */
INLINE vf unpack_scale(const packed_chunk *c, size_t group, int row, const weight_format f) {
    return unpack_entries(c->scales + row * (f.scales == SCALE_F16 ? 2 : 1), group * STRIP,
                          c->factors + row, f.scales);
}

/* Returns what must be taken from each of a group's scaled bytes to give its weight: its minimum,
 * less the part that `byte_offset` has already taken. */
INLINE vf unpack_minimum(const packed_chunk *c, size_t group, int row, vf scale,
                         const weight_format f) {
    const vf minimum = unpack_entries(c->minimums + row * (f.scales == SCALE_F16 ? 2 : 1),
                                      group * STRIP, c->factors + STRIP + row, f.scales);
    return byte_offset(f) ? vf_fma(scale, vf_splat((float)-byte_offset(f)), minimum) : minimum;
}

/* Unpacks a whole chunk. */
INLINE void unpack_chunk(const packed_chunk c, unpacked_chunk *restrict out,
                         const weight_format f) {
    for (int row = 0; row < STRIP; row += LANES)
        for (int b = 0; b < c.blocks; b++) {
            UNROLL for (int q = 0; q < BLOCK_QUADS; q++)
                vf_store((float *)&out->quads[b][q][row], (vf)unpack_quad(&c, b, q, row, f));
            UNROLL for (int part = 0; part < BLOCK / f.group; part++) {
                const int g = b * (BLOCK / f.group) + part;
                const vf scale = unpack_scale(&c, g, row, f);
                vf_store(&out->scales[g][row], scale);
                if (f.has_minimums)
                    vf_store(&out->minimums[g][row], unpack_minimum(&c, g, row, scale, f));
            }
        }
}
