/* Runs a forward pass: each operation in turn, spread over the pool by output. */
#include "forward.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { STEP_DONE, STEP_DROPPED, STEP_NO_MEMORY };
enum { ROWS_A_TASK = 4 };

void *reserve(scratch *s, size_t bytes) {
    if (bytes > s->bytes) {
        free(s->data);
        bytes = CEIL_DIV(bytes, 4096) * 4096;
        s->data = aligned_alloc(64, bytes);
        s->bytes = s->data ? bytes : 0;
    }
    return s->data;
}

static void fill_angles(float *cos_sin, const float *frequencies, int half, int position) {
    for (int i = 0; i < half; i++) {
        const double angle = (float)position * frequencies[i]; /* in float, as models are trained */
        cos_sin[i] = (float)cos(angle);
        cos_sin[half + i] = (float)sin(angle);
    }
}

static void remember_row(const pass *p, int row) {
    const op *o = p->op;
    const place at = p->places[row];
    const float *key = row_of(o->in, row) + o->heads * o->head_dim;
    const size_t page = at.pages[at.position / PAGE_TOKENS] * page_halves(o->head_dim);
    for (int head = 0; head < o->kv_heads; head++, key += o->head_dim)
        p->runner->family->remember(kv_head_of(o, head) + page, at.position % PAGE_TOKENS, key,
                                    key + o->kv_heads * o->head_dim, o->head_dim);
}

static void run_row(const pass *p, int row) {
    const op *o = p->op;
    const family *f = p->runner->family;
    float *out = row_of(o->out, row);
    switch (o->kind) {
    case OP_EMBED:
        unpack_row(&o->weights, p->step->tokens[row], out);
        break;
    case OP_ANGLES:
        fill_angles(out, o->vector, o->out.width / 2, p->places[row].position);
        break;
    case OP_NORM:
        f->norm(out, row_of(o->in, row), o->vector, o->out.width, o->scalar);
        break;
    case OP_ROPE:
        for (int head = 0; head < o->heads + o->kv_heads; head++)
            f->rotate(out + head * o->head_dim, row_of(o->in, row), o->head_dim);
        break;
    case OP_ATTENTION:
        remember_row(p, row);
        break;
    case OP_GATE:
        f->gate(out, row_of(o->in, row), row_of(o->in, row) + o->out.width, o->out.width);
        break;
    }
}

static void rows_task(const void *context, int task) {
    const pass *p = context;
    for (int row = task * ROWS_A_TASK; row < MIN((task + 1) * ROWS_A_TASK, p->rows); row++)
        run_row(p, row);
}

typedef struct {
    const family *family;
    product product;
} product_job;

static void quantise_task(const void *context, int task) {
    const product_job *job = context;
    for (int row = task * ROWS_A_TASK; row < MIN((task + 1) * ROWS_A_TASK, job->product.tokens);
         row++)
        job->family->quantise(&job->product, row);
}

static void multiply_task(const void *context, int strip) {
    const product_job *job = context;
    job->family->multiply(&job->product, strip);
}

static bool multiply_rows(const pass *p) {
    const op *o = p->op;
    runner *r = p->runner;
    product_job job = {r->family,
                       {&o->weights, o->in.data, NULL, o->out.data, o->in.stride, o->out.stride,
                        p->rows, o->accumulate}};
    if (o->weights.type != WEIGHTS_BF16) {
        const size_t blocks = (size_t)(p->rows + MAX_TILE_TOKENS) * (o->weights.columns / BLOCK);
        if (!(job.product.quantised = reserve(&r->quantised, blocks * sizeof(input_block))))
            return false;
        pool_run(r->pool, p->step->threads, CEIL_DIV(p->rows, ROWS_A_TASK), quantise_task, &job);
    }
    pool_run(r->pool, p->step->threads, o->weights.rows / STRIP, multiply_task, &job);
    return true;
}

/* From here on, the pass has only the rows whose logits are wanted. */
static void select_rows(pass *p) {
    const op *o = p->op;
    p->rows = p->step->logit_count;
    for (int row = 0; row < p->rows; row++)
        memcpy(row_of(o->out, row), row_of(o->in, p->step->logit_rows[row]),
               o->out.width * sizeof(float));
}

static bool run_op(pass *p) {
    if (p->op->kind == OP_MATMUL)
        return multiply_rows(p);
    if (p->op->kind == OP_SELECT)
        select_rows(p);
    else
        pool_run(p->runner->pool, p->step->threads, CEIL_DIV(p->rows, ROWS_A_TASK), rows_task, p);
    return p->op->kind != OP_ATTENTION || attend_rows(p);
}

EXPORT int lw_forward(runner *r, const op *ops, int op_count, const step *s) {
    pass p = {.runner = r, .step = s};
    for (int i = 0; i < s->span_count; i++)
        p.rows += s->spans[i].count;
    place *places = reserve(&r->places, p.rows * sizeof *places);
    if (!(p.places = places))
        return STEP_NO_MEMORY;
    for (const span *at = s->spans; at < s->spans + s->span_count; at++)
        for (int i = 0; i < at->count; i++)
            *places++ = (place){at->pages, at->position + i};

    for (p.op = ops; p.op < ops + op_count && p.rows; p.op++) {
        if (s->interrupt && atomic_load_explicit(s->interrupt, memory_order_relaxed))
            return STEP_DROPPED;
        if (!run_op(&p))
            return STEP_NO_MEMORY;
    }
    return STEP_DONE;
}

EXPORT runner *lw_runner_create(const family *f, int threads) {
    runner *r = calloc(1, sizeof *r);
    if (r && (r->pool = pool_create(threads))) {
        r->family = f;
        return r;
    }
    free(r);
    return NULL;
}

EXPORT void lw_runner_destroy(runner *r) {
    pool_destroy(r->pool);
    free(r->places.data);
    free(r->quantised.data);
    free(r->tiles.data);
    free(r->partials.data);
    free(r);
}
