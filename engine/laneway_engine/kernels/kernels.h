/* All kernels share these data layouts, and each kernel family provides this table of functions.
 *
 * Every kernel keeps one rule: an output adds its terms in one order, whatever the tile, the batch
 * or the thread that computes it. That is why logits are equal bit for bit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum {
    BLOCK = 32,       /* inputs that share a scale */
    PANEL = 16,       /* output rows stored side by side */
    STRIP = 32,       /* output rows in one task; matrices are padded to this */
    PAGE_TOKENS = 32, /* positions in a KV page */
    STRETCH = 256,    /* positions under one softmax; boundaries are absolute */
    TILE_QUERIES = 6, /* queries that share each load of a key or value */
    MAX_HEAD_DIM = 256,
    MAX_TILE_TOKENS = 8,
};

/* AVX2 has no 8-bit dot product with a 32-bit sum, and widening every product would halve its
 * speed. So it adds a block in two 16-bit halves: inputs 0 and 1 of every four, and inputs 2 and 3.
 * A half cannot overflow, by Cauchy-Schwarz, because both quantisers bound its Euclidean norm. */
enum { WEIGHT_NORM_LIMIT = 200, INPUT_NORM_LIMIT = 163 };
_Static_assert(INT16_MAX >= WEIGHT_NORM_LIMIT * INPUT_NORM_LIMIT, "a half block must fit 16 bits");

typedef enum { WEIGHTS_Q8, WEIGHTS_Q4, WEIGHTS_BF16 } weight_type;

/* A packed matrix is [panel][block][line][PANEL] of 32-bit words, one word for each output row:
 *   q8    8 lines; a word holds 4 consecutive weights, each plus 128
 *   q4    4 lines; a word holds 8, each plus 8: the first 4 in its low nibbles
 *   bf16  16 lines; a word holds 2
 * A weight is its level, times its block's entry in `scales`, [panel][block][PANEL] of f16, times
 * its column's entry in `gains`. A bf16 matrix has neither. */
typedef struct {
    int32_t type, rows, columns;
    const uint32_t *words;
    const uint16_t *scales;
    const float *gains;
    const float *bias; /* optional */
} matrix;

/* Returns how many lines of PANEL words hold one block of a panel, for a weight type. */
static inline int block_lines(int type) {
    return type == WEIGHTS_Q8 ? 8 : type == WEIGHTS_Q4 ? 4 : 16;
}

/* An input block is 32 of one token's inputs, quantised to 8 bits.
 *
 * `step` is the value of one level, and `start` is the initial sum that cancels the weights'
 * offset. Where sums are in halves, the step is stored as a 16-bit multiple of the token's unit,
 * which the instruction that joins the halves multiplies by at no cost. */
typedef struct {
    int8_t values[BLOCK];
    union {
        float step;
        int32_t units_twice; /* in each half of the word */
    };
    int32_t start;
} input_block;

/* A product describes one matrix multiplication: out[token][row] (+)= weights[row] . in[token] */
typedef struct {
    const matrix *weights;
    const float *in;
    input_block *quantised; /* [token tile][block][token in tile] */
    float *units;           /* [token] */
    float *out;
    size_t in_stride, out_stride;
    int tokens;
    bool accumulate;
} product;

typedef enum { KV_F16, KV_F32, KV_Q8 } kv_type;

/* A page of one KV head is two halves: keys as [head_dim][PAGE_TOKENS], then values as
 * [PAGE_TOKENS][head_dim]. In q8, each half ends in float scales, [block of dims][PAGE_TOKENS]. */

/* Returns the size of one number in a KV cache of this type. */
static inline size_t item_bytes(int type) { return type == KV_F32 ? 4 : type == KV_F16 ? 2 : 1; }

/* Returns the size of one KV head's keys in a page. Its values take the same. */
static inline size_t half_page_bytes(int type, int head_dim) {
    const size_t scales = type == KV_Q8 ? CEIL_DIV(head_dim, BLOCK) : 0;
    return PAGE_TOKENS * (head_dim * item_bytes(type) + scales * sizeof(float));
}

/* A query tile is a few queries of one sequence that read the same KV head, in order of
 * position. */
typedef struct {
    const float *query[TILE_QUERIES];
    float *out[TILE_QUERIES];
    int32_t oldest[TILE_QUERIES], visible[TILE_QUERIES]; /* a query sees [oldest, visible) */
    int count, head_dim, kv_type;
    float scale;
    const char *head; /* page 0 of this layer's KV head */
    const int32_t *pages;
} query_tile;

/* A partial attention is a tile's result over some positions, before division by `total`. For each
 * query it has the highest score, the total of the weights, and the weighted sum of values. */
typedef struct {
    float peak[TILE_QUERIES], total[TILE_QUERIES];
    _Alignas(64) float sum[TILE_QUERIES][MAX_HEAD_DIM];
} partial_attention;

/* A kernel family is the kernels for one instruction set. The folder family/ defines them. */
typedef struct {
    void (*quantise)(const product *, int token);
    void (*multiply)(const product *, int strip);
    void (*norm)(float *out, const float *in, const float *weight, int width, float epsilon,
                 bool accumulate);
    void (*gate)(float *out, const float *gate, const float *up, int width, bool gelu);
    void (*rotate)(float *head, const float *cos_sin, int dims);
    void (*store_kv)(char *page, int in_page, const float *key, const float *value, int head_dim,
                     int kv_type);
    void (*attend)(const query_tile *, int stretch, partial_attention *out);
    void (*merge)(const query_tile *, int stretch, partial_attention *into,
                  const partial_attention *next);
    double (*exponentiate)(float *out, const float *in, int count, float scale, float *peak);
} family;

/* Converts one row of a packed matrix back to floats, as an embedding lookup needs. */
void unpack_row(const matrix *, int row, float *out);
