/* These records describe a forward pass: its operations, the step that it runs on, and its
 * progress. binding.py mirrors `buffer`, `op`, `span` and `step`. */
#pragma once

#include "kernels.h"
#include "pool.h"
#include "scratch.h"

/* The kinds before OP_MATMUL work on each row by itself. */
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

/* A buffer holds activations: one row for each token of the step. */
typedef struct {
    float *data;
    int32_t width, stride;
} buffer;

/* An op is one operation of a model's graph, with the addresses of the memory that it uses. */
typedef struct {
    int32_t kind;
    buffer out, in;
    matrix weights;                    /* embed, matmul */
    const float *vector;               /* norm: the weight; angles: the frequencies */
    float scalar;                      /* embed, angles, attention: a factor; norm: epsilon */
    int32_t accumulate;                /* matmul, norm */
    int32_t heads, kv_heads, head_dim; /* rope, attention; norm: `heads` pieces of `head_dim` */
    int32_t window;                    /* attention: the positions that a query sees; 0 for all */
    int32_t wanted_only;               /* attention: no later operation reads the other rows */
    int32_t kv_type, pool_pages;       /* attention */
    char *kv;                          /* attention: this layer's [KV head][page] */
} op;

/* A span is consecutive tokens of one sequence. Its rows follow those of the span before it. */
typedef struct {
    const int32_t *pages;
    int32_t position, count;
    int32_t wanted; /* logits are wanted for this many of its last rows */
} span;

/* A step is the input of one forward pass: the spans, their tokens, and how to run them. */
typedef struct {
    const span *spans;
    const int32_t *tokens;
    int32_t span_count, threads;
    const _Atomic uint64_t *interrupt; /* optional: the step is dropped once this is not 0 */
    int64_t spare_core_ns;
} step;

/* A runner holds what lasts between steps: the kernel family, the threads and scratch memory. */
typedef struct {
    const family *family;
    pool *pool;
    scratch locations, quantised, tiles, partials;
} runner;

/* A row's key and value go to this position of the sequence that has these pages. */
typedef struct {
    const int32_t *pages;
    int32_t position;
} kv_location;

/* A pass is the state of the step in progress, as its current operation sees it. */
typedef struct {
    runner *runner;
    const step *step;
    const op *op;
    const kv_location *locations; /* one for each row */
    int rows;
} pass;

static inline float *row_address(buffer b, int row) { return b.data + (size_t)row * b.stride; }

/* Returns the address of one KV head's part of a page, in an attention operation's layer. */
static inline char *page_address(const op *o, int kv_head, int page) {
    return o->kv +
           ((size_t)kv_head * o->pool_pages + page) * 2 * half_page_bytes(o->kv_type, o->head_dim);
}
