/* A forward pass runs on the thread pool, with each output computed by one thread.
 *
 * Operations on single rows run back to back, with the per-row work of the operation that follows
 * them, so that a row stays in one core's cache and the threads wait for each other less often. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "attend.h"
#include "pass.h"

enum { STEP_DONE, STEP_DROPPED, STEP_NO_MEMORY };
enum { ROWS_PER_TASK = 4 };

/* Writes the rope angles of one position: `half` cosines, and then `half` sines, each times
 * `scale`. */
static void fill_angles(float *cos_sin, const float *frequencies, int half, int position,
                        float scale) {
    for (int i = 0; i < half; i++) {
        const double angle = (float)position * frequencies[i]; /* in float, as models are trained */
        cos_sin[i] = (float)cos(angle) * scale;
        cos_sin[half + i] = (float)sin(angle) * scale;
    }
}

/* Copies one row's keys and values into its sequence's page of the KV cache. */
static void store_row_kv(const pass *p, int row) {
    const op *o = p->op;
    const kv_location at = p->locations[row];
    const float *key = row_address(o->in, row) + o->heads * o->head_dim;
    for (int head = 0; head < o->kv_heads; head++, key += o->head_dim)
        p->runner->family->store_kv(page_address(o, head, at.pages[at.position / PAGE_TOKENS]),
                                    at.position % PAGE_TOKENS, key, key + o->kv_heads * o->head_dim,
                                    o->head_dim, o->kv_type);
}

/* Applies one single-row operation, such as a norm or rope, to one row. */
static void run_row_op(const pass *p, const op *o, int row) {
    const family *f = p->runner->family;
    float *out = row_address(o->out, row);
    switch (o->kind) {
    case OP_EMBED:
        unpack_row(&o->weights, p->step->tokens[row], out);
        for (int i = 0; i < o->out.width; i++)
            out[i] *= o->scalar;
        break;
    case OP_ANGLES:
        fill_angles(out, o->vector, o->out.width / 2, p->locations[row].position, o->scalar);
        break;
    case OP_NORM:
        for (int at = 0; at < o->heads * o->head_dim; at += o->head_dim)
            f->norm(out + at, row_address(o->in, row) + at, o->vector, o->head_dim, o->scalar,
                    o->accumulate);
        break;
    case OP_ROPE:
        for (int head = 0; head < o->heads + o->kv_heads; head++)
            f->rotate(out + head * o->head_dim, row_address(o->in, row), o->in.width);
        break;
    case OP_SILU:
    case OP_GELU:
        f->gate(out, row_address(o->in, row), row_address(o->in, row) + o->out.width, o->out.width,
                o->kind == OP_GELU);
        break;
    }
}

/* A stage is the single-row operations from `first` up to the pass's current operation, with the
 * per-row preparation that the current one needs: storing KV, or quantising inputs. */
typedef struct {
    const pass *pass;
    const op *first;
    bool stores_kv;
    product product;
} stage;

/* Runs a stage's single-row operations and per-row preparation on ROWS_PER_TASK rows. */
static void row_ops_task(const void *context, int task) {
    const stage *s = context;
    const pass *p = s->pass;
    for (int row = task * ROWS_PER_TASK; row < MIN((task + 1) * ROWS_PER_TASK, p->rows); row++) {
        for (const op *o = s->first; o < p->op; o++)
            run_row_op(p, o, row);
        if (s->stores_kv)
            store_row_kv(p, row);
        if (s->product.quantised)
            p->runner->family->quantise(&s->product, row);
    }
}

/* Runs a stage's per-row work, if it has any, for all rows on the thread pool. */
static void run_row_ops(const stage *s) {
    const pass *p = s->pass;
    if (s->first < p->op || s->stores_kv || s->product.quantised)
        pool_run(p->runner->pool, p->step->threads, CEIL_DIV(p->rows, ROWS_PER_TASK), row_ops_task,
                 s);
}

/* Computes one strip of the outputs of a stage's matrix product, for all tokens. */
static void multiply_strip_task(const void *context, int strip) {
    const stage *s = context;
    s->pass->runner->family->multiply(&s->product, strip);
}

/* Gives a product the memory for its quantised inputs. Returns false if there is none. */
static bool reserve_inputs(product *to, scratch *from) {
    const size_t chunks = (size_t)to->tokens * CEIL_DIV(to->weights->columns, CHUNK);
    const size_t bytes = chunks * (2 * sizeof(input_chunk) + 1) + to->tokens * sizeof(float);
    if (!(to->quantised = reserve_scratch(from, bytes)))
        return false;
    to->second = to->quantised + chunks; /* a last tile may read on into these */
    to->units = (float *)(to->second + chunks);
    to->has_second = (bool *)(to->units + to->tokens);
    return true;
}

/* Runs a stage that ends in a matrix product. Returns false if scratch memory runs out. */
static bool run_matmul_stage(stage *s) {
    const pass *p = s->pass;
    const op *o = p->op;
    s->product = (product){.weights = &o->weights,
                           .in = o->in.data,
                           .out = o->out.data,
                           .in_stride = o->in.stride,
                           .out_stride = o->out.stride,
                           .tokens = p->rows,
                           .accumulate = o->accumulate};
    if (is_quantised(o->weights.type) && !reserve_inputs(&s->product, &p->runner->quantised))
        return false;
    run_row_ops(s);
    pool_run(p->runner->pool, p->step->threads, o->weights.rows / STRIP, multiply_strip_task, s);
    return true;
}

/* Moves the rows whose logits are wanted to the top of a buffer, and returns their number. */
static int keep_wanted_rows(const step *s, buffer b) {
    int kept = 0, end = 0;
    for (const span *at = s->spans; at < s->spans + s->span_count; at++) {
        end += at->count;
        for (int row = end - at->wanted; row < end; row++, kept++)
            if (kept != row)
                memcpy(row_address(b, kept), row_address(b, row), b.width * sizeof(float));
    }
    return kept;
}

/* Runs operations up to and including the next one that needs all rows at once. Returns false if
 * scratch memory runs out. */
static bool run_stage(pass *p, const op *end) {
    stage s = {.pass = p, .first = p->op};
    while (p->op < end && p->op->kind < OP_MATMUL)
        p->op++;
    if (p->op == end) {
        run_row_ops(&s);
        return true;
    }
    bool done = true;
    if (p->op->kind == OP_MATMUL) {
        done = run_matmul_stage(&s);
    } else if ((s.stores_kv = p->op->kind == OP_ATTENTION)) {
        run_row_ops(&s);
        done = attend_rows(p);
    } else {
        run_row_ops(&s);
        p->rows = keep_wanted_rows(p->step, p->op->out);
    }
    p->op++;
    return done;
}

/* Runs all the operations on one step. Returns STEP_DONE, STEP_DROPPED if the step was interrupted,
 * or STEP_NO_MEMORY. */
EXPORT int lw_forward(runner *r, const op *ops, int op_count, const step *s) {
    pass p = {.runner = r, .step = s};
    pool_spare_core(r->pool, s->spare_core_ns);
    for (int i = 0; i < s->span_count; i++)
        p.rows += s->spans[i].count;
    kv_location *locations = reserve_scratch(&r->locations, p.rows * sizeof *locations);
    if (!(p.locations = locations))
        return STEP_NO_MEMORY;
    for (const span *at = s->spans; at < s->spans + s->span_count; at++)
        for (int i = 0; i < at->count; i++)
            *locations++ = (kv_location){at->pages, at->position + i};

    for (p.op = ops; p.op < ops + op_count && p.rows;) {
        if (s->interrupt && atomic_load_explicit(s->interrupt, memory_order_relaxed))
            return STEP_DROPPED;
        if (!run_stage(&p, ops + op_count))
            return STEP_NO_MEMORY;
    }
    return STEP_DONE;
}

/* Returns a new runner with its threads started, or NULL on failure. */
EXPORT runner *lw_runner_create(const family *f, int threads) {
    runner *r = calloc(1, sizeof *r);
    if (r && (r->pool = pool_create(threads))) {
        r->family = f;
        return r;
    }
    free(r);
    return NULL;
}

/* Stops a runner's threads, and frees it with its scratch memory. */
EXPORT void lw_runner_destroy(runner *r) {
    pool_destroy(r->pool);
    free(r->locations.data);
    free(r->quantised.data);
    free(r->tiles.data);
    free(r->partials.data);
    free(r);
}
