/* These functions write one row's weights into the packed layout, and read a row back. */
#include "pack.h"

#include "simd/portable.h"

/* Returns the size of a packed matrix. `rows` must be a multiple of STRIP, `columns` of BLOCK. */
EXPORT size_t lw_packed_bytes(int rows, int columns, int type) {
    return chunk_offset(type, columns, rows, 0);
}

/* Writes the plane of a block's codes that has `bits` bits, from bit `first` of each code on. */
static void store_plane(uint32_t *words, const uint8_t *codes, int first, int bits) {
    const uint32_t mask = 0x01010101u * ((1u << bits) - 1);
    for (int line = 0; line < bits; line++) {
        uint32_t word = 0, quad;
        for (int shift = 0; shift < 8; shift += bits, codes += 4) {
            memcpy(&quad, codes, sizeof quad);
            word |= (quad >> first & mask) << shift;
        }
        words[line * PANEL] = word;
    }
}

/* Reads what `store_plane` wrote, and adds it to the block's codes. */
static void load_plane(const uint32_t *words, uint8_t *codes, int first, int bits) {
    for (int line = 0; line < bits; line++)
        for (int shift = 0; shift < 8; shift += bits)
            for (int i = 0; i < 4; i++)
                *codes++ |= (words[line * PANEL] >> (8 * i + shift) & ((1u << bits) - 1)) << first;
}

/* Writes a row's entries of an array that is [count][PANEL], as f16 or else as bytes. */
static void store_entries(char *array, int row, const uint16_t *entries, int count, bool f16) {
    for (int i = 0; i < count; i++)
        if (f16)
            ((uint16_t *)array)[i * PANEL + row] = entries[i];
        else
            array[i * PANEL + row] = (char)entries[i];
}

void store_row_chunk(char *panels, int type, int columns, int row, int column,
                     const row_chunk *from) {
    const weight_format f = FORMATS[type];
    const int blocks = chunk_blocks(columns, column), groups = blocks * BLOCK / f.group,
              low = low_plane_bits(f.bits);
    const chunk_layout at = lay_out_chunk(f, blocks);
    char *chunk = panels + chunk_offset(type, columns, row, column);
    row %= PANEL;
    for (int b = 0; b < blocks; b++) {
        uint32_t *words = (uint32_t *)(chunk + at.codes) + b * f.bits * PANEL + row;
        store_plane(words, from->codes + b * BLOCK, 0, low);
        store_plane(words + low * PANEL, from->codes + b * BLOCK, low, f.bits - low);
    }
    if (f.scales == SCALE_BYTE)
        store_entries(chunk, row, from->factors, 1 + f.has_minimums, true);
    store_entries(chunk + at.scales, row, from->scales, groups, f.scales == SCALE_F16);
    if (f.has_minimums)
        store_entries(chunk + at.minimums, row, from->minimums, groups, f.scales == SCALE_F16);
}

/* Returns entry `index` of an array of f16. */
static float read_f16(const char *array, int index) {
    return vf_load_f16((uint16_t[LANES]){((const uint16_t *)array)[index]})[0];
}

/* Returns entry `index` of a chunk's scales or minimums. `factor` points at their row's factor. */
static float read_scale(scale_kind kind, const char *array, int index, const char *factor) {
    if (kind == SCALE_F16)
        return read_f16(array, index);
    if (kind == SCALE_BYTE)
        return (float)(int8_t)array[index] * read_f16(factor, 0);
    return ((vf)vi_splat((uint8_t)array[index] << 23))[0] * 0.5f;
}

/* Converts one row of a chunk of a quantised type to floats. */
static void unpack_row_chunk(const char *chunk, const weight_format f, int blocks, int row,
                             float *out) {
    const chunk_layout at = lay_out_chunk(f, blocks);
    const int low = low_plane_bits(f.bits);
    uint8_t codes[CHUNK] = {0};
    for (int b = 0; b < blocks; b++) {
        const uint32_t *words = (const uint32_t *)(chunk + at.codes) + b * f.bits * PANEL + row;
        load_plane(words, codes + b * BLOCK, 0, low);
        load_plane(words + low * PANEL, codes + b * BLOCK, low, f.bits - low);
    }
    const char *factor = chunk + 2 * row;
    for (int g = 0; g < blocks * BLOCK / f.group; g++) {
        const int index = g * PANEL + row;
        const float scale = read_scale(f.scales, chunk + at.scales, index, factor),
                    minimum = f.has_minimums ? read_scale(f.scales, chunk + at.minimums, index,
                                                          factor + 2 * PANEL)
                                             : 0;
        for (int i = g * f.group; i < (g + 1) * f.group; i++)
            out[i] =
                scale * (float)(f.table ? CODE_TABLES[f.table][codes[i]] : codes[i] - f.offset) -
                minimum;
    }
}

/* Returns one weight of a chunk of a float type. */
static float read_float(const char *chunk, int type, int row, int column) {
    if (type == F32)
        return ((const float *)chunk)[column * PANEL + row];
    if (type == F16)
        return read_f16(chunk, column * PANEL + row);
    const uint32_t pair = ((const uint32_t *)chunk)[column / 2 * PANEL + row];
    return ((vf)vi_splat((int32_t)(pair >> column % 2 * 16 << 16)))[0];
}

void unpack_row(const matrix *m, int row, float *out) {
    for (int column = 0; column < m->columns; column += CHUNK) {
        const char *chunk = m->panels + chunk_offset(m->type, m->columns, row, column);
        const int blocks = chunk_blocks(m->columns, column);
        if (is_quantised(m->type))
            unpack_row_chunk(chunk, FORMATS[m->type], blocks, row % PANEL, out + column);
        else
            for (int i = 0; i < blocks * BLOCK; i++)
                out[column + i] = read_float(chunk, m->type, row % PANEL, i);
    }
    for (int i = 0; m->gains && i < m->columns; i++)
        out[i] *= m->gains[i];
}
