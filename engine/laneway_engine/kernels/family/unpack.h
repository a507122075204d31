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
    _Alignas(64) uint32_t quads[CHUNK / 4][STRIP];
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

/* Returns LANES of a chunk's scales or minimums as floats. `factors` are those of their rows. */
INLINE vf unpack_floats(const char *first, const uint16_t *factors, const scale_kind kind) {
    if (kind == SCALE_F16)
        return vf_load_f16((const uint16_t *)first);
    const vi bytes = vi_load_i8((const int8_t *)first);
    if (kind == SCALE_BYTE)
        return vf_from_ints(bytes) * vf_load_f16(factors);
    return (vf)((bytes & 0xff) << 23) * 0.5f;
}

/* Returns words whose two 16-bit halves are LANES signed bytes from `low`, and from `high`. */
INLINE vf unpack_halves(const char *low, const char *high) {
    return (vf)LOW_HALVES((vu)vi_load_i8((const int8_t *)low), (vu)vi_load_i8((const int8_t *)high));
}

/* Returns a group's scales for LANES rows from `row` on. They are floats, or else integers that
 * stand in both halves of each word. */
INLINE vf unpack_scale(const packed_chunk *c, size_t group, int row, const weight_format f) {
    const char *first = c->scales + (group * STRIP + row) * (f.scales == SCALE_F16 ? 2 : 1);
    return scales_in_integers(f) ? unpack_halves(first, first)
                                 : unpack_floats(first, c->factors + row, f.scales);
}

/* Returns a group's minimums for LANES rows from `row` on. They are floats, less the part that
 * `byte_offset` has already taken, or else integers that are paired with the next group's. */
INLINE vf unpack_minimum(const packed_chunk *c, size_t group, int row, const weight_format f) {
    const char *first = c->minimums + (group * STRIP + row) * (f.scales == SCALE_F16 ? 2 : 1);
    if (scales_in_integers(f))
        return unpack_halves(first, first + STRIP);
    const vf minimum = unpack_floats(first, c->factors + STRIP + row, f.scales);
    if (!byte_offset(f))
        return minimum;
    return vf_fma(unpack_scale(c, group, row, f), vf_splat((float)-byte_offset(f)), minimum);
}

/* Unpacks LANES rows of a chunk, from `row` on. */
INLINE void unpack_rows(const packed_chunk c, int row, unpacked_chunk *restrict out,
                        const weight_format f) {
    NO_UNROLL for (int b = 0; b < c.blocks; b++) {
        UNROLL for (int q = 0; q < BLOCK_QUADS; q++)
            vu_store(out->quads[b * BLOCK_QUADS + q] + row, unpack_quad(&c, b, q, row, f));
        UNROLL for (int part = 0; part < BLOCK / f.group; part++) {
            const int g = b * (BLOCK / f.group) + part;
            vf_store(out->scales[g] + row, unpack_scale(&c, g, row, f));
            if (f.has_minimums)
                vf_store(out->minimums[g] + row, unpack_minimum(&c, g, row, f));
        }
    }
}

/* Does the same with the groups in pairs; see `unpacks_first`. A last group that has no partner is
 * paired with itself, and meets inputs of zero. */
INLINE void unpack_paired_rows(const packed_chunk c, int row, unpacked_chunk *restrict out,
                               const weight_format f) {
    const int group_quads = f.group / 4, second_quad = group_quads % BLOCK_QUADS;
    NO_UNROLL for (int g = 0; g < c.blocks * (BLOCK / f.group); g += 2) {
        const int block = g * f.group / BLOCK, second = MIN(block + f.group / BLOCK, c.blocks - 1);
        vu a[BLOCK_QUADS], b[BLOCK_QUADS];
        UNROLL for (int q = 0; q < group_quads; q++) {
            a[q] = unpack_quad(&c, block, q, row, f);
            b[q] = unpack_quad(&c, second, second_quad + q, row, f);
            vu_store(out->quads[g * group_quads + q] + row, LOW_HALVES(a[q], b[q]));
            vu_store(out->quads[(g + 1) * group_quads + q] + row, HIGH_HALVES(a[q], b[q]));
        }
        const char *scales = c.scales + g * STRIP + row;
        vf_store(out->scales[g] + row, unpack_halves(scales, scales + STRIP));
    }
    for (int g = 0; f.has_minimums && g < CHUNK / f.group; g += 2)
        vf_store(out->minimums[g] + row, unpack_minimum(&c, g, row, f));
}

/* Unpacks a whole chunk. */
INLINE void unpack_chunk(const packed_chunk c, unpacked_chunk *out, const weight_format f) {
    NO_UNROLL for (int row = 0; row < STRIP; row += LANES) if (scales_in_integers(f))
        unpack_paired_rows(c, row, out, f);
    else unpack_rows(c, row, out, f);
}
