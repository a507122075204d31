/* These kernels unpack any quantised type into the one form that is multiplied: a byte for each
 * code, and a word for each scale. A tile does so as it goes, unless its batch is large. */
#pragma once

#include "sums.h"

/* A packed chunk holds the addresses of a chunk's arrays in one panel. The next panel's lie
 * `panel_bytes` further on. */
typedef struct {
    const char *factors, *scales, *minimums;
    const char *codes; /* or the values of a float type */
    size_t panel_bytes;
    int blocks;
} packed_chunk;

/* An unpacked panel is a panel's chunk, which stays in the first-level cache while all the tokens
 * use it. */
typedef struct {
    _Alignas(64) uint32_t quads[CHUNK / 4][PANEL];
    float scales[MAX_CHUNK_GROUPS][PANEL];
    float minimums[MAX_CHUNK_GROUPS][PANEL];
} unpacked_panel;

/* Returns the address of entry [index][row] in one of a chunk's arrays, whose entries have `size`
 * bytes. The row may be in a later panel. */
INLINE const void *locate(const packed_chunk *c, const char *array, size_t index, size_t row,
                          size_t size) {
    return array + row / PANEL * c->panel_bytes + (index * PANEL + row % PANEL) * size;
}

/* Returns the same chunk, `count` panels further on. */
INLINE packed_chunk skip_panels(packed_chunk c, int count) {
    const size_t bytes = count * c.panel_bytes;
    return (packed_chunk){c.factors + bytes, c.scales + bytes, c.minimums + bytes,
                          c.codes + bytes,   c.panel_bytes,    c.blocks};
}

/* Returns a quad's bits from a plane of `bits` bits, which starts at line `first` of a block. They
 * are moved up to bit `first` of each byte. */
INLINE vu unpack_plane(const uint32_t *block, int quad, const int first, const int bits) {
    const vu word = vu_load(block + (first + quad * bits / 8) * PANEL);
    const int shift = quad * bits % 8 - first;
    return (shift < 0 ? word << -shift : word >> shift) & 0x01010101u * ((1u << bits) - 1) << first;
}

/* Returns one quad of a block for LANES rows from `row` on, as the bytes that are multiplied. */
INLINE vu unpack_quad(const packed_chunk *c, size_t block, int quad, int row,
                      const weight_format f) {
    const uint32_t *words = locate(c, c->codes, block * f.bits, row, 4);
    const int low = low_plane_bits(f.bits);
    vu codes = unpack_plane(words, quad, 0, low);
    if (f.bits > low)
        codes |= unpack_plane(words, quad, low, f.bits - low);
    if (f.table) {
        byte_table table;
        memcpy(&table, CODE_TABLES[f.table], sizeof table);
        return look_up_bytes(table + (uint8_t)byte_offset(f), codes);
    }
    return fills_bytes(f) && !byte_offset(f) ? codes ^ 0x80808080 : codes;
}

/* Returns the factors of LANES rows' scales, or of their `minimums`. */
INLINE vf unpack_factors(const packed_chunk *c, bool minimums, int row) {
    return vf_load_f16(locate(c, c->factors, minimums, row, 2));
}

/* Returns a group's scales, or its `minimums`, for LANES rows from `row` on, as floats. */
INLINE vf unpack_floats(const packed_chunk *c, bool minimums, size_t group, int row,
                        const scale_kind kind) {
    const char *array = minimums ? c->minimums : c->scales;
    if (kind == SCALE_F16)
        return vf_load_f16(locate(c, array, group, row, 2));
    const vi bytes = vi_load_i8(locate(c, array, group, row, 1));
    if (kind == SCALE_BYTE)
        return vf_from_ints(bytes) * unpack_factors(c, minimums, row);
    return (vf)((bytes & 0xff) << 23) * 0.5f;
}

/* Returns words whose 16-bit halves are the entries of groups `low` and `high` in an array of
 * bytes. They are passed on as floats, but never used as such. */
INLINE vf unpack_halves(const packed_chunk *c, const char *array, size_t low, size_t high,
                        int row) {
    return (vf)LOW_HALVES((vu)vi_load_i8(locate(c, array, low, row, 1)),
                          (vu)vi_load_i8(locate(c, array, high, row, 1)));
}

/* Returns a group's scales for LANES rows from `row` on. They are floats, or else integers that
 * stand in both halves of each word. */
INLINE vf unpack_scale(const packed_chunk *c, size_t group, int row, const weight_format f) {
    return scales_in_integers(f) ? unpack_halves(c, c->scales, group, group, row)
                                 : unpack_floats(c, false, group, row, f.scales);
}

/* Returns a group's minimums for LANES rows from `row` on. They are floats, less the part that
 * `byte_offset` has already taken, or else integers that are paired with the next group's. */
INLINE vf unpack_minimum(const packed_chunk *c, size_t group, int row, const weight_format f) {
    if (scales_in_integers(f))
        return unpack_halves(c, c->minimums, group, group + 1, row);
    const vf minimum = unpack_floats(c, true, group, row, f.scales);
    if (!byte_offset(f))
        return minimum;
    return vf_fma(unpack_scale(c, group, row, f), vf_splat((float)-byte_offset(f)), minimum);
}

/* Returns what an unpacked panel holds in the place of a quad. For squares, each pair of quads is
 * regrouped: the first place has both quads of two rows, and the second has those of the next two.
 */
INLINE vu arrange_quad(const packed_chunk *c, size_t block, int quad, int row,
                       const weight_format f) {
#if MULTIPLIES_SQUARES
    return zip_words(unpack_quad(c, block, quad & ~1, row, f),
                     unpack_quad(c, block, quad | 1, row, f), quad & 1);
#else
    return unpack_quad(c, block, quad, row, f);
#endif
}

/* Unpacks LANES rows of a chunk, from `row` on, into their panel. */
INLINE void unpack_rows(const packed_chunk c, int row, unpacked_panel *restrict out,
                        const weight_format f) {
    NO_UNROLL for (int b = 0; b < c.blocks; b++) {
        UNROLL for (int q = 0; q < BLOCK_QUADS; q++)
            vu_store(out->quads[b * BLOCK_QUADS + q] + row % PANEL, arrange_quad(&c, b, q, row, f));
        UNROLL for (int part = 0; part < BLOCK / f.group; part++) {
            const int g = b * (BLOCK / f.group) + part;
            vf_store(out->scales[g] + row % PANEL, unpack_scale(&c, g, row, f));
            if (f.has_minimums)
                vf_store(out->minimums[g] + row % PANEL, unpack_minimum(&c, g, row, f));
        }
    }
}

/* Unpacks LANES rows of a chunk with the groups in pairs; see `unpacks_first`. A last group that
 * has no partner is paired with itself, and meets inputs of zero. */
INLINE void unpack_paired_rows(const packed_chunk c, int row, unpacked_panel *restrict out,
                               const weight_format f) {
    const int quads = f.group / 4;
    NO_UNROLL for (int g = 0; g < c.blocks * (BLOCK / f.group); g += 2) {
        const int block = g * f.group / BLOCK, partner = MIN(block + f.group / BLOCK, c.blocks - 1);
        UNROLL for (int q = 0; q < quads; q++) {
            const vu a = unpack_quad(&c, block, q, row, f),
                     b = unpack_quad(&c, partner, (quads + q) % BLOCK_QUADS, row, f);
            vu_store(out->quads[g * quads + q] + row % PANEL, LOW_HALVES(a, b));
            vu_store(out->quads[(g + 1) * quads + q] + row % PANEL, HIGH_HALVES(a, b));
        }
        vf_store(out->scales[g] + row % PANEL, unpack_halves(&c, c.scales, g, g + 1, row));
    }
    for (int g = 0; f.has_minimums && g < CHUNK / f.group; g += 2)
        vf_store(out->minimums[g] + row % PANEL, unpack_minimum(&c, g, row, f));
}

/* Unpacks a chunk in all the panels of a strip. */
INLINE void unpack_chunk(const packed_chunk c, unpacked_panel *out, const weight_format f) {
    NO_UNROLL for (int row = 0; row < STRIP; row += LANES) {
        if (scales_in_integers(f))
            unpack_paired_rows(c, row, out + row / PANEL, f);
        else
            unpack_rows(c, row, out + row / PANEL, f);
    }
}
