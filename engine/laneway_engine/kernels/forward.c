/* Runs a forward pass, spread over the pool by output.
 *
 * Operations on single rows run back to back, with the per-row work of the operation that follows
 * them, so that a row stays in one core's cache and the threads meet less often. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "attend.h"
#include "pass.h"

enum { STEP_DONE, STEP_DROPPED, STEP_NO_MEMORY };
enum { ROWS_A_TASK = 4 };

static void fill_angles(float *cos_sin, const float *frequencies, int half, int position) {
    for (int i = 0; i < half; i++) {
        const double angle = (float)position * frequencies[i]; /* in float, as models are trained */
        cos_sin[i] = (float)cos(angle);
        cos_sin[half + i] = (float)sin(angle);
    }
}

static void store_row_kv(const pass *p, int row) {
    const op *o = p->op;
    const place at = p->places[row];
    const float *key = row_of(o->in, row) + o->heads * o->head_dim;
    for (int head = 0; head < o->kv_heads; head++, key += o->head_dim)
        p->runner->family->store_kv(page_of(o, head, at.pages[at.position / PAGE_TOKENS]),
                                    at.position % PAGE_TOKENS, key, key + o->kv_heads * o->head_dim,
                                    o->head_dim, o->kv_type);
}

static void run_row(const pass *p, const op *o, int row) {
    const family *f = p->runner->family;
    float *out = row_of(o->out, row);
    switch (o->kind) {
    case OP_EMBED:
        unpack_row(&o->weights, p->step->tokens[row], out);
        for (int i = 0; i < o->out.width; i++)
            out[i] *= o->scalar;
        break;
    case OP_ANGLES:
        fill_angles(out, o->vector, o->out.width / 2, p->places[row].position);
        break;
    case OP_NORM:
        for (int at = 0; at < o->heads * o->head_dim; at += o->head_dim)
            f->norm(out + at, row_of(o->in, row) + at, o->vector, o->head_dim, o->scalar,
                    o->accumulate);
        break;
    case OP_ROPE:
        for (int head = 0; head < o->heads + o->kv_heads; head++)
            f->rotate(out + head * o->head_dim, row_of(o->in, row), o->head_dim);
        break;
    case OP_SILU:
    case OP_GELU:
        f->gate(out, row_of(o->in, row), row_of(o->in, row) + o->out.width, o->out.width,
                o->kind == OP_GELU);
        break;
    }
}

/* The row operations from `first` up to the pass's present one, and what that one needs. */
typedef struct {
    const pass *pass;
    const op *first;
    bool stores_kv;
    product product;
} stage;

static void rows_task(const void *context, int task) {
    const stage *s = context;
    const pass *p = s->pass;
    for (int row = task * ROWS_A_TASK; row < MIN((task + 1) * ROWS_A_TASK, p->rows); row++) {
        for (const op *o = s->first; o < p->op; o++)
            run_row(p, o, row);
        if (s->stores_kv)
            store_row_kv(p, row);
        if (s->product.quantised)
            p->runner->family->quantise(&s->product, row);
    }
}

static void run_rows(const stage *s) {
    const pass *p = s->pass;
    if (s->first < p->op || s->stores_kv || s->product.quantised)
        pool_run(p->runner->pool, p->step->threads, CEIL_DIV(p->rows, ROWS_A_TASK), rows_task, s);
}

static void multiply_task(const void *context, int strip) {
    const stage *s = context;
    s->pass->runner->family->multiply(&s->product, strip);
}

static bool multiply_rows(stage *s) {
    const pass *p = s->pass;
    const op *o = p->op;
    s->product = (product){.weights = &o->weights,
                           .in = o->in.data,
                           .out = o->out.data,
                           .in_stride = o->in.stride,
                           .out_stride = o->out.stride,
                           .tokens = p->rows,
                           .accumulate = o->accumulate};
    if (o->weights.type != WEIGHTS_BF16) {
        const size_t blocks = (size_t)(p->rows + MAX_TILE_TOKENS) * (o->weights.columns / BLOCK);
        s->product.quantised = reserve(&p->runner->quantised, blocks * sizeof(input_block));
        s->product.units = reserve(&p->runner->units, p->rows * sizeof(float));
        if (!s->product.quantised || !s->product.units)
            return false;
    }
    run_rows(s);
    pool_run(p->runner->pool, p->step->threads, o->weights.rows / STRIP, multiply_task, s);
    return true;
}

/* Moves the rows whose logits are wanted to the top of a buffer, and counts them. */
static int select_rows(const step *s, buffer b) {
    int kept = 0, end = 0;
    for (const span *at = s->spans; at < s->spans + s->span_count; at++) {
        end += at->count;
        for (int row = end - at->wanted; row < end; row++, kept++)
            if (kept != row)
                memcpy(row_of(b, kept), row_of(b, row), b.width * sizeof(float));
    }
    return kept;
}

/* Runs up to the next operation that needs all rows at once, and that one. */
static bool run_stage(pass *p, const op *end) {
    stage s = {.pass = p, .first = p->op};
    while (p->op < end && p->op->kind < OP_MATMUL)
        p->op++;
    if (p->op == end) {
        run_rows(&s);
        return true;
    }
    bool done = true;
    if (p->op->kind == OP_MATMUL) {
        done = multiply_rows(&s);
    } else if ((s.stores_kv = p->op->kind == OP_ATTENTION)) {
        run_rows(&s);
        done = attend_rows(p);
    } else {
        run_rows(&s);
        p->rows = select_rows(p->step, p->op->out);
    }
    p->op++;
    return done;
}

EXPORT int lw_forward(runner *r, const op *ops, int op_count, const step *s) {
    pass p = {.runner = r, .step = s};
    pool_spare_core(r->pool, s->spare_core_ns);
    for (int i = 0; i < s->span_count; i++)
        p.rows += s->spans[i].count;
    place *places = reserve(&r->places, p.rows * sizeof *places);
    if (!(p.places = places))
        return STEP_NO_MEMORY;
    for (const span *at = s->spans; at < s->spans + s->span_count; at++)
        for (int i = 0; i < at->count; i++)
            *places++ = (place){at->pages, at->position + i};

    for (p.op = ops; p.op < ops + op_count && p.rows;) {
        if (s->interrupt && atomic_load_explicit(s->interrupt, memory_order_relaxed))
            return STEP_DROPPED;
        if (!run_stage(&p, ops + op_count))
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
    free(r->units.data);
    free(r->tiles.data);
    free(r->partials.data);
    free(r);
}
