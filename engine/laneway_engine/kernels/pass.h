/* These records describe a forward pass: its operations, the step that it runs on, and its
 * progress. binding.py mirrors `buffer`, `op`, `span` and `step`. */
#pragma once

#include "kernels.h"
#include "pool.h"
#include "scratch.h"

/* The kinds before OP_MATMUL work on each row by itself. models/builder.py says what each does. */
typedef enum {
    OP_EMBED,
    OP_ANGLES,
    OP_NORM,
    OP_LAYER_NORM,
    OP_ROPE,
    OP_ACTIVATE,
    OP_SCALE,
    OP_STORE_KV,
    OP_CHOOSE,
    OP_GATHER,
    OP_COMBINE,
    OP_DELTA_GATES,
    OP_KEEP,
    OP_MATMUL,
    OP_ATTENTION,
    OP_SORT,
    OP_CONVOLVE,
    OP_DELTA_RULE,
    OP_SELECT
} op_kind;

typedef enum { LOOKUP_TOKEN, LOOKUP_POSITION, LOOKUP_TEXT, LOOKUP_NONE } lookup_kind;
typedef enum { POOL_LAST, POOL_FIRST, POOL_MEAN, POOL_MAX } pooling_kind;

enum { MAX_INPUTS = 4, MAX_VECTORS = 2 };

/* A buffer is some columns of the activations, which have a row for each token of the step. The
 * columns are `pieces` of `width` floats, such as heads, which start `spacing` apart. */
typedef struct {
    float *data;
    int32_t width, stride, pieces, spacing;
} buffer;

/* An op is one operation of a model's graph, with the addresses of the memory that it uses. */
typedef struct {
    int32_t kind;
    buffer out, in[MAX_INPUTS];
    matrix weights; /* with `routed`, the first of the experts', which follow each other */
    const float *vector[MAX_VECTORS];
    float scale, epsilon, limit;
    int32_t accumulate, activation;
    int32_t routed;       /* it works on a row for each token and chosen expert */
    int32_t experts;      /* sort: how many there are to choose from */
    int32_t renormalise;  /* choose: the chosen experts' weights add up to 1 */
    int32_t window;       /* attention: the positions that a query sees; 0 for all */
    int32_t two_way;      /* attention: a query sees its whole span, or half the window each way */
    int32_t refines_ends; /* matmul: the inputs of a span's first and last rows get 15 bits */
    int32_t lookup;       /* embed: what picks the table's row */
    int32_t first_row;    /* embed: the row for position 0 */
    int32_t pooling;      /* select: how a span's rows become its wanted ones */
    int32_t taps;         /* convolve: the positions that an output sees */
    int32_t tiled;        /* delta rule: value head h has key head h % heads, not h / group */
    int32_t kv_type, kv_heads, pool_pages, page_table;
    char *kv;             /* this layer's [KV head][page] */
    int64_t state_offset; /* of this layer's part of a recurrent state, in floats */
} op;

/* A span is consecutive tokens of one sequence. Its rows follow those of the span before it.
 *
 * Only its first `settled` tokens enter `state_after`, since the others may yet be cut off.
 * OP_KEEP saves their inputs, from row `first_kept` of its output on. */
typedef struct {
    const int32_t *pages[2];   /* a table for whole layers, and one for those that keep a window */
    const float *state_before; /* NULL at position 0; may be `state_after` if no op has an output */
    float *state_after;
    int32_t position, count;
    int32_t wanted; /* logits are wanted for this many of its last rows */
    int32_t settled, first_kept;
    int32_t second_text;  /* the position at which a pair's second text starts, or 0 */
    int32_t first_pooled; /* the first of the rows that are pooled */
} span;

/* A step is the input of one forward pass: the spans, their tokens, and how to run them. */
typedef struct {
    const span *spans;
    const int32_t *tokens;
    int32_t span_count, threads;
    const _Atomic uint64_t *interrupt; /* optional: the step stops once this is not `resting` */
    int64_t spare_core_ns;
    uint64_t resting;
    int64_t longest_ns; /* optional: the step also stops once it has run for this long */
    int32_t next_op;    /* where the step starts, and where an interrupted one could go on */
} step;

/* A runner holds what lasts between steps: the kernel family, the threads and scratch memory. */
typedef struct {
    const family *family;
    pool *pool;
    scratch places, routing, products, quantised, tiles, partials;
} runner;

/* A row's token is the one at `index` in this span. */
typedef struct {
    const span *span;
    int32_t index;
} row_place;

/* A row group is consecutive rows that one expert's matrix multiplies. */
typedef struct {
    int32_t expert, first_row, rows;
} row_group;

/* A routing says where OP_SORT has put the row of each token and chosen expert. */
typedef struct {
    int rows, group_count;
    row_group *groups;
    int32_t *row_of; /* [token][choice] */
    int32_t *token_of, *group_of;
} routing;

/* A pass is the state of the step in progress, as its current operation sees it. After OP_SELECT,
 * its spans and rows are only the wanted ones. */
typedef struct {
    runner *runner;
    const step *step;
    const op *op;
    span *spans;
    row_place *places; /* one for each row */
    int *first_rows;   /* one for each span */
    int rows;
    routing routing;
} pass;

static inline float *row_address(buffer b, int row) { return b.data + (size_t)row * b.stride; }

static inline float *piece_address(buffer b, int row, int piece) {
    return row_address(b, row) + piece * b.spacing;
}

/* Returns the address of one KV head's part of a page, in an operation's layer. */
static inline char *page_address(const op *o, int kv_head, int page) {
    return o->kv + ((size_t)kv_head * o->pool_pages + page) * 2 *
                       half_page_bytes(o->kv_type, o->in[0].width);
}

/* Runs tasks 0 to `tasks` - 1 on the step's threads, and waits for them. */
static inline void run_on_threads(const pass *p, int tasks, task_function *f, const void *context) {
    pool_run(p->runner->pool, p->step->threads, tasks, f, context);
}
