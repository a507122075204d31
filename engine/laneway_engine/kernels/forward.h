/* A forward pass as a list of operations, and the step that it runs on. binding.py mirrors these.
 */
#pragma once

#include "kernels.h"
#include "pool.h"

typedef enum {
    OP_EMBED,
    OP_ANGLES,
    OP_NORM,
    OP_MATMUL,
    OP_ROPE,
    OP_ATTENTION,
    OP_GATE,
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
    matrix weights;                    /* embed, matmul */
    const float *vector;               /* norm: the weight; angles: the frequencies */
    float scalar;                      /* norm: epsilon; attention: the scale of the scores */
    int32_t accumulate;                /* matmul */
    int32_t heads, kv_heads, head_dim; /* rope, attention */
    int32_t pool_pages;                /* attention */
    uint16_t *kv;                      /* attention: this layer's [KV head][page] */
} op;

/* Consecutive tokens of one sequence. Its rows follow those of the span before it. */
typedef struct {
    const int32_t *pages;
    int32_t position, count;
} span;

typedef struct {
    const span *spans;
    const int32_t *tokens;
    const int32_t *logit_rows; /* ascending */
    int32_t span_count, logit_count, threads;
    const _Atomic uint64_t *interrupt; /* optional: the step is dropped once this is not 0 */
} step;

/* Memory that grows to the largest step seen. */
typedef struct {
    void *data;
    size_t bytes;
} scratch;

typedef struct {
    const family *family;
    pool *pool;
    scratch places, quantised, tiles, partials;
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

static inline uint16_t *kv_head_of(const op *o, int kv_head) {
    return o->kv + (size_t)kv_head * o->pool_pages * page_halves(o->head_dim);
}

void *reserve(scratch *, size_t bytes);
bool attend_rows(const pass *);
