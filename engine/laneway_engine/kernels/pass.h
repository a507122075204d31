/* A forward pass as a list of operations, and the step that it runs on. binding.py mirrors these.
 */
#pragma once

#include "kernels.h"
#include "pool.h"
#include "scratch.h"

/* Those before OP_MATMUL work on each row by itself. */
typedef enum {
    OP_EMBED,
    OP_ANGLES,
    OP_NORM,
    OP_ROPE,
    OP_SILU,
    OP_GELU,
    OP_MATMUL,
    OP_ATTENTION,
    OP_SELECT
} op_kind;

/* One row for each token of the step. */
typedef struct {
    float *data;
    int32_t width, stride;
} buffer;

typedef struct {
    int32_t kind;
    buffer out, in;
    matrix weights;      /* embed, matmul */
    const float *vector; /* norm: the weight; angles: the frequencies */
    float scalar;        /* embed: a factor; norm: epsilon; attention: the scores' scale */
    int32_t accumulate;  /* matmul, norm */
    int32_t heads, kv_heads, head_dim; /* rope, attention; norm: that many pieces of that width */
    int32_t window;                    /* attention: the positions that a query sees; 0 for all */
    int32_t wanted_only;               /* attention: no later operation reads the other rows */
    int32_t kv_type, pool_pages;       /* attention */
    char *kv;                          /* attention: this layer's [KV head][page] */
} op;

/* Consecutive tokens of one sequence. Its rows follow those of the span before it. */
typedef struct {
    const int32_t *pages;
    int32_t position, count;
    int32_t wanted; /* logits are wanted for this many of its last rows */
} span;

typedef struct {
    const span *spans;
    const int32_t *tokens;
    int32_t span_count, threads;
    const _Atomic uint64_t *interrupt; /* optional: the step is dropped once this is not 0 */
    int64_t spare_core_ns;
} step;

typedef struct {
    const family *family;
    pool *pool;
    scratch places, quantised, units, tiles, partials;
} runner;

typedef struct {
    const int32_t *pages;
    int32_t position;
} place;

/* What an operation sees of the step in progress. */
typedef struct {
    runner *runner;
    const step *step;
    const op *op;
    const place *places; /* one for each row */
    int rows;
} pass;

static inline float *row_of(buffer b, int row) { return b.data + (size_t)row * b.stride; }

static inline char *page_of(const op *o, int kv_head, int page) {
    return o->kv +
           ((size_t)kv_head * o->pool_pages + page) * 2 * half_page_bytes(o->kv_type, o->head_dim);
}
