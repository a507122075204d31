/* All kernels share these data layouts, and each kernel family provides this table of functions.
 *
 * Every kernel keeps one rule: an output adds its terms in one order, whatever the tile, the batch
 * or the thread that computes it. That is why logits are equal bit for bit. */
#pragma once

#include "weights.h"

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum {
    PAGE_TOKENS = 32, /* positions in a KV page */
    STRETCH = 256,    /* positions under one softmax; boundaries are absolute */
    TILE_QUERIES = 6, /* queries that share each load of a key or value */
    MAX_HEAD_DIM = 512,
    STATE_COLUMNS = 32, /* columns in a block of the delta rule's state */
    MAX_STATE_ROWS = 256,
};

/* AVX2 has no 8-bit dot product with a 32-bit sum, and widening every product would halve its
 * speed. So it adds a block in two 16-bit halves: inputs 0 and 1 of every four, and inputs 2 and 3.
 * A half of Q8_0 cannot overflow, by Cauchy-Schwarz, because the Euclidean norms of its weights and
 * of its inputs are both bounded. family/sums.h says why the other types' halves fit. */
enum { WEIGHT_NORM_LIMIT = 200, INPUT_NORM_LIMIT = 163 };
_Static_assert(INT16_MAX >= WEIGHT_NORM_LIMIT * INPUT_NORM_LIMIT, "a half block must fit 16 bits");

/* An input chunk is one token's inputs to a chunk of weights, quantised to 8 bits.
 *
 * Each block has a step, which is the value of one level. family/sums.h says which of three forms
 * it takes: a float; a 16-bit multiple of the token's unit, which the instruction that joins the
 * halves multiplies by at no cost; or a small multiple of `chunk_step`. In that last form, blocks
 * that are far smaller than the largest are left to a second input chunk, with a step of its own.
 * In the other forms, a refined token has what its rounding left over in second chunks.
 *
 * Each group of weights has a start, the initial sum that cancels their offset, and the sum of its
 * inputs, by which its minimum is multiplied. With scales in integers, that sum has 16 bits, and
 * in a type without minimums it is the start of the group when groups are paired. */
typedef struct {
    _Alignas(64) int32_t quads[CHUNK / 4];
    union {
        float steps[CHUNK_BLOCKS];
        int32_t multiples[CHUNK_BLOCKS]; /* in both halves; paired groups have one each */
    };
    float chunk_step;
    _Alignas(64) int32_t starts[MAX_CHUNK_GROUPS];
    union {
        float negated_sums[MAX_CHUNK_GROUPS];
        int16_t negated_sum_halves[MAX_CHUNK_GROUPS];
        int32_t negated_sum_pairs[MAX_CHUNK_GROUPS / 2];
    };
} input_chunk;

/* A product describes one matrix multiplication: out[token][row] (+)= weights[row] . in[token] */
typedef struct {
    const matrix *weights;
    const float *in;
    input_chunk *quantised, *second; /* [chunk][token] */
    bool *has_second;                /* [chunk][token] */
    float *units;                    /* [token]: a last factor of all its sums */
    float *out;
    size_t in_stride, out_stride;
    int tokens;
    float scale; /* of the outputs, bias and all */
    bool accumulate;
    bool refines; /* some tokens may have second chunks, whatever the weights' type */
} product;

typedef enum { KV_F16, KV_F32, KV_Q8, KV_Q16 } kv_type;

/* A page of one KV head is two halves: keys as [head_dim][PAGE_TOKENS], then values as
 * [PAGE_TOKENS][head_dim]. In q8, each half ends in float scales, [block of dims][PAGE_TOKENS].
 *
 * In q16, each half ends in one scale for each position. Its integers are multiplied two at a time,
 * so keys are [head_dim / 2][PAGE_TOKENS][2], and values are [PAGE_TOKENS / 2][head_dim][2]. */

/* A sum of q16's products fits 32 bits. A key and a query are each scaled to a Euclidean norm of
 * Q16_NORM at most. A value has Q16_VALUE_LEVELS each side of zero, and a stretch's weights are
 * scaled to a total of Q16_WEIGHT_TOTAL at most. Both limits leave room for rounding. */
enum { Q16_NORM = 46000, Q16_VALUE_LEVELS = 4095, Q16_WEIGHT_TOTAL = 524000 };
_Static_assert((int64_t)(Q16_NORM + MAX_HEAD_DIM / 2) * (Q16_NORM + MAX_HEAD_DIM / 2) <= INT32_MAX,
               "a score must fit 32 bits");
_Static_assert((int64_t)(Q16_WEIGHT_TOTAL + STRETCH) * Q16_VALUE_LEVELS <= INT32_MAX,
               "a weighted sum must fit 32 bits");

/* Returns the size of one number in a KV cache of this type. */
static inline size_t item_bytes(int type) { return type == KV_F32 ? 4 : type == KV_Q8 ? 1 : 2; }

/* Returns the size of one KV head's keys in a page. Its values take the same. */
static inline size_t half_page_bytes(int type, int head_dim) {
    const size_t scales = type == KV_Q8 ? CEIL_DIV(head_dim, BLOCK) : type == KV_Q16;
    return PAGE_TOKENS * (head_dim * item_bytes(type) + scales * sizeof(float));
}

/* A query tile is a few queries of one sequence that read the same KV head, in order of
 * position. */
typedef struct {
    const float *query[TILE_QUERIES];
    float *out[TILE_QUERIES];
    int32_t oldest[TILE_QUERIES], visible[TILE_QUERIES]; /* a query sees [oldest, visible) */
    float sink[TILE_QUERIES]; /* a score that has no value, or minus infinity */
    int count, head_dim, kv_type;
    float scale;
    const char *head; /* page 0 of this layer's KV head */
    const int32_t *pages;
} query_tile;

/* A tile stretch is the positions of one stretch that a tile's queries see. */
typedef struct {
    const query_tile *tile;
    int stretch;
} tile_stretch;

/* A partial attention is a tile's result over some positions, before division by `total`. For each
 * query it has the highest score, the total of the weights, and the weighted sum of values. */
typedef struct {
    float peak[TILE_QUERIES], total[TILE_QUERIES];
    _Alignas(64) float sum[TILE_QUERIES][MAX_HEAD_DIM];
} partial_attention;

typedef enum {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU,
    ACTIVATION_EXACT_GELU,
    ACTIVATION_SIGMOID,
    ACTIVATION_CLAMPED_SILU,
    ACTIVATION_SOFT_CAP
} activation;

/* A delta token is one token's inputs and output, for one block of the delta rule's state. */
typedef struct {
    const float *query, *key, *value;
    float *out;
    float strength, decay;
} delta_token;

/* A kernel family is the kernels for one instruction set. The folder family/ defines them. */
typedef struct {
    void (*quantise)(const product *, int token, bool refine);
    void (*multiply)(const product *, int strip);
    void (*norm)(float *out, const float *in, const float *weight, int width, float epsilon,
                 float factor, bool accumulate);
    void (*layer_norm)(float *out, const float *in, const float *weight, const float *bias,
                       int width, float epsilon);
    void (*activate)(float *out, const float *in, const float *up, int width, int kind, float scale,
                     float limit);
    void (*rotate)(float *head, const float *cos_sin, int dims);
    void (*store_kv)(char *page, int in_page, const float *key, const float *value, int head_dim,
                     int kv_type);
    void (*attend)(tile_stretch now, tile_stretch next, partial_attention *out);
    void (*merge)(const query_tile *, int stretch, partial_attention *into,
                  const partial_attention *next);
    void (*update_state)(float *to, const float *from, const delta_token *, int key_dim);
    double (*exponentiate)(float *out, const float *in, int count, float scale, float *peak);
} family;

/* Converts one row of a packed matrix back to floats, as an embedding lookup needs. */
void unpack_row(const matrix *, int row, float *out);
