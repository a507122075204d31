/* These are the types of packed weights, and the layout that all of them share.
 *
 * A quantised weight is `scale * (code - offset) - minimum`. A group of 16 or 32 weights in a row
 * shares its scale and minimum. The types have GGUF's names, and can hold the same values as
 * GGUF's, except that Q8_0 must keep to WEIGHT_NORM_LIMIT.
 *
 * A packed matrix is [panel][chunk], so each panel is read as one stream. In a chunk, every array
 * has the panel's rows innermost, so that each vector lane is one output row:
 *
 *   factors   [1 or 2][PANEL] of f16, for the scales and any minimums. Only with SCALE_BYTE
 *   scales    [group][PANEL]
 *   minimums  [group][PANEL], if the type has them
 *   codes     [block][line][PANEL] of 32-bit words, with as many lines as a code has bits
 *
 * A quad is four consecutive codes, one in each byte of a word. Codes of 3, 5 or 6 bits are split
 * into a low plane of 2 or 4 bits and a high plane of the rest. In a plane of n bits, each line
 * holds 8 / n quads, the first in the lowest bits of each byte.
 *
 * A float type has only values: [column][PANEL], or [pair of columns][PANEL] of words for BF16. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK = 32,  /* inputs that share a quantisation step */
    PANEL = 16,  /* output rows stored side by side */
    STRIP = 32,  /* output rows in one task; matrices are padded to this */
    CHUNK = 256, /* columns stored together; a row's last chunk may have fewer blocks */
    CHUNK_BLOCKS = CHUNK / BLOCK,
    MAX_CHUNK_GROUPS = CHUNK / 16,
    BLOCK_QUADS = BLOCK / 4,
    LINE_BYTES = PANEL * 4,
};

typedef enum {
    SCALE_NONE,     /* a float type */
    SCALE_F16,      /* scales and minimums are f16 */
    SCALE_BYTE,     /* they are signed bytes, times the chunk's factors */
    SCALE_EXPONENT, /* a byte e stands for 2^(e - 128) */
} scale_kind;

typedef enum { TABLE_NONE, TABLE_IQ4, TABLE_FP4 } table_kind;

/* The columns are those of `weight_format`. types.py lists the names in the same order. */
#define EACH_TYPE(X) \
    X(F32, 32, 32, 0, SCALE_NONE, false, TABLE_NONE) \
    X(F16, 16, 32, 0, SCALE_NONE, false, TABLE_NONE) \
    X(BF16, 16, 32, 0, SCALE_NONE, false, TABLE_NONE) \
    X(Q8_0, 8, 32, 128, SCALE_F16, false, TABLE_NONE) \
    X(Q4_0, 4, 32, 8, SCALE_F16, false, TABLE_NONE) \
    X(Q4_1, 4, 32, 0, SCALE_F16, true, TABLE_NONE) \
    X(Q5_0, 5, 32, 16, SCALE_F16, false, TABLE_NONE) \
    X(Q5_1, 5, 32, 0, SCALE_F16, true, TABLE_NONE) \
    X(Q2_K, 2, 16, 0, SCALE_BYTE, true, TABLE_NONE) \
    X(Q3_K, 3, 16, 4, SCALE_BYTE, false, TABLE_NONE) \
    X(Q4_K, 4, 32, 0, SCALE_BYTE, true, TABLE_NONE) \
    X(Q5_K, 5, 32, 0, SCALE_BYTE, true, TABLE_NONE) \
    X(Q6_K, 6, 16, 32, SCALE_BYTE, false, TABLE_NONE) \
    X(IQ4_NL, 4, 32, 128, SCALE_F16, false, TABLE_IQ4) \
    X(IQ4_XS, 4, 32, 128, SCALE_BYTE, false, TABLE_IQ4) \
    X(MXFP4, 4, 32, 12, SCALE_EXPONENT, false, TABLE_FP4)

#define TYPE_NAME(name, ...) name,
typedef enum { EACH_TYPE(TYPE_NAME) } weight_type;

/* A weight format says how a type stores its weights. */
typedef struct {
    int bits, group, offset;
    scale_kind scales;
    bool has_minimums;
    table_kind table; /* if there is one, a code stands for its entry there, plus `offset` */
} weight_format;

#define TYPE_FORMAT(name, ...) {__VA_ARGS__},
static const weight_format FORMATS[] = {EACH_TYPE(TYPE_FORMAT)};

static const int8_t CODE_TABLES[][16] = {
    [TABLE_IQ4] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    [TABLE_FP4] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
};

/* A matrix is packed weights. Each is also multiplied by its column's entry in `gains`. */
typedef struct {
    int32_t type, rows, columns;
    const char *panels;
    const float *gains; /* optional, and only for a quantised type */
    const float *bias;  /* optional */
} matrix;

/* A chunk layout gives the byte offset of each array that follows a chunk's factors. */
typedef struct {
    size_t scales, minimums, codes, size;
} chunk_layout;

/* Returns the layout of a chunk that has `blocks` blocks in each row. */
static inline chunk_layout lay_out_chunk(const weight_format f, int blocks) {
    const size_t item = f.scales == SCALE_NONE  ? 0
                        : f.scales == SCALE_F16 ? 2
                                                : 1,
                 scale_bytes = item * blocks * (BLOCK / f.group) * PANEL;
    chunk_layout at = {.scales = (f.scales == SCALE_BYTE) * (1 + f.has_minimums) * 2 * PANEL};
    at.minimums = at.scales + scale_bytes;
    at.codes = (at.minimums + f.has_minimums * scale_bytes + 63) / 64 * 64; /* on a cache line */
    at.size = at.codes + (size_t)blocks * f.bits * LINE_BYTES;
    return at;
}

/* Returns the number of blocks in a row's chunk that starts at `column`. */
static inline int chunk_blocks(int columns, int column) {
    return (columns - column < CHUNK ? columns - column : CHUNK) / BLOCK;
}

/* Returns the size of a panel that has this many columns. */
static inline size_t panel_bytes(const weight_format f, int columns) {
    const int rest = columns % CHUNK / BLOCK;
    return columns / CHUNK * lay_out_chunk(f, CHUNK_BLOCKS).size +
           (rest ? lay_out_chunk(f, rest).size : 0);
}

/* Returns the number of bits that a code of `bits` has in its low plane. */
static inline int low_plane_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

static inline bool is_quantised(int type) { return FORMATS[type].scales != SCALE_NONE; }
