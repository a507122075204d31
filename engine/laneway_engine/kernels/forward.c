/* A forward pass runs on the thread pool, with each output computed by one thread.
 *
 * Operations on single rows run back to back, with the per-row work of the operation that follows
 * them, so that a row stays in one core's cache and the threads wait for each other less often. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "attend.h"
#include "experts.h"
#include "recurrent.h"
#include "row_ops.h"
#include "select.h"

enum { STEP_DONE, STEP_DROPPED, STEP_NO_MEMORY };
enum { ROWS_PER_TASK = 4 };

/* A group product multiplies one group of rows by its own matrix. A dense layer has one group. */
typedef struct {
    matrix weights;
    product product;
    int first_row;
} group_product;

/* A stage is the single-row operations from `first` up to the pass's current operation. If that is
 * a matrix product, the stage also quantises its inputs. */
typedef struct {
    const pass *pass;
    const op *first;
    int rows;
    group_product *products;
    bool quantises;
} stage;

static bool is_at_an_end(row_place at) { return at.index == 0 || at.index == at.span->count - 1; }

/* Runs a stage's single-row operations and quantising on ROWS_PER_TASK rows. */
static void row_ops_task(const void *context, int task) {
    const stage *s = context;
    const pass *p = s->pass;
    for (int row = task * ROWS_PER_TASK; row < MIN((task + 1) * ROWS_PER_TASK, s->rows); row++) {
        for (const op *o = s->first; o < p->op; o++)
            run_row_op(p, o, row);
        if (s->quantises) {
            const group_product *g = &s->products[p->op->routed ? p->routing.group_of[row] : 0];
            const bool refine = p->op->refines_ends && is_at_an_end(p->places[row]);
            p->runner->family->quantise(&g->product, row - g->first_row, refine);
        }
    }
}

/* Runs a stage's per-row work, if it has any, for all rows on the thread pool. */
static void run_row_ops(const stage *s) {
    if (s->first < s->pass->op || s->quantises)
        run_on_threads(s->pass, CEIL_DIV(s->rows, ROWS_PER_TASK), row_ops_task, s);
}

/* Computes one strip of the outputs of one group's product. */
static void multiply_strip_task(const void *context, int task) {
    const stage *s = context;
    const int strips = s->pass->op->weights.rows / STRIP;
    s->pass->runner->family->multiply(&s->products[task / strips].product, task % strips);
}

/* Describes the product of a group of an op's rows with its expert's matrix. */
static void describe_product(group_product *g, const op *o, row_group group) {
    const size_t rows_before = (size_t)group.expert * o->weights.rows;
    g->first_row = group.first_row;
    g->weights = o->weights;
    g->weights.panels +=
        rows_before / PANEL * panel_bytes(FORMATS[o->weights.type], o->weights.columns);
    if (g->weights.bias)
        g->weights.bias += rows_before;
    g->product = (product){.weights = &g->weights,
                           .in = row_address(o->in[0], group.first_row),
                           .out = row_address(o->out, group.first_row),
                           .in_stride = o->in[0].stride,
                           .out_stride = o->out.stride,
                           .tokens = group.rows,
                           .scale = o->scale,
                           .accumulate = o->accumulate,
                           .refines = o->refines_ends};
}

/* Gives a stage's products the memory for their quantised inputs. Returns false if there is none.
 */
static bool reserve_inputs(const stage *s, int groups) {
    const size_t row_chunks = CEIL_DIV(s->pass->op->weights.columns, CHUNK),
                 chunks = s->rows * row_chunks;
    input_chunk *first = reserve_scratch(
        &s->pass->runner->quantised, chunks * (2 * sizeof *first + 1) + s->rows * sizeof(float));
    if (!first)
        return false;
    input_chunk *second = first + chunks; /* a last tile may read on into these */
    float *units = (float *)(second + chunks);
    for (group_product *g = s->products; g < s->products + groups; g++) {
        g->product.quantised = first + g->first_row * row_chunks;
        g->product.second = second + g->first_row * row_chunks;
        g->product.units = units + g->first_row;
        g->product.has_second = (bool *)(units + s->rows) + g->first_row * row_chunks;
    }
    return true;
}

/* Runs a stage that ends in a matrix product. Each matrix is read once, and its strips are tasks.
 * Returns false if scratch memory runs out. */
static bool run_matmul_stage(stage *s) {
    const pass *p = s->pass;
    const op *o = p->op;
    const int groups = o->routed ? p->routing.group_count : 1;
    s->rows = o->routed ? p->routing.rows : p->rows;
    if (!(s->products = reserve_scratch(&p->runner->products, groups * sizeof *s->products)))
        return false;
    for (int i = 0; i < groups; i++)
        describe_product(&s->products[i], o,
                         o->routed ? p->routing.groups[i] : (row_group){.rows = p->rows});
    if ((s->quantises = is_quantised(o->weights.type)) && !reserve_inputs(s, groups))
        return false;
    run_row_ops(s);
    run_on_threads(p, groups * (o->weights.rows / STRIP), multiply_strip_task, s);
    return true;
}

/* Numbers the pass's rows: those of every token of the step, or only the wanted ones. */
static void place_rows(pass *p, bool wanted_only) {
    p->rows = 0;
    for (int i = 0; i < p->step->span_count; i++) {
        span *s = memcpy(&p->spans[i], &p->step->spans[i], sizeof *s);
        if (wanted_only) {
            s->position += s->count - s->wanted;
            s->count = s->wanted;
        }
        p->first_rows[i] = p->rows;
        for (int index = 0; index < s->count; index++)
            p->places[p->rows++] = (row_place){s, index};
    }
}

/* Runs operations up to and including the next one that needs all rows at once. Returns false if
 * scratch memory runs out. */
static bool run_stage(pass *p, const op *end) {
    stage s = {.pass = p, .first = p->op, .rows = p->rows};
    while (p->op < end && p->op->kind < OP_MATMUL)
        p->op++;
    if (p->op == end || p->op->kind != OP_MATMUL)
        run_row_ops(&s);
    if (p->op == end)
        return true;
    bool done = true;
    switch (p->op->kind) {
    case OP_MATMUL:
        done = run_matmul_stage(&s);
        break;
    case OP_ATTENTION:
        done = attend_rows(p);
        break;
    case OP_SORT:
        done = sort_by_expert(p);
        break;
    case OP_CONVOLVE:
        convolve_rows(p);
        break;
    case OP_DELTA_RULE:
        run_delta_rule(p);
        break;
    case OP_SELECT:
        select_rows(p->step, p->op);
        place_rows(p, true);
        break;
    }
    p->op++;
    return done;
}

/* Sets a pass up as it was before the operation `next`, with the rows and the routing that it had
 * there. Returns false if scratch memory runs out. */
static bool go_on_from(pass *p, const op *first, const op *next) {
    bool selected = false;
    const op *sort = NULL;
    for (const op *o = first; o < next; o++) {
        selected |= o->kind == OP_SELECT;
        sort = o->kind == OP_SORT ? o : o->kind == OP_COMBINE ? NULL : sort;
    }
    place_rows(p, selected);
    const bool routed = !(p->op = sort) || sort_by_expert(p);
    p->op = next;
    return routed;
}

/* Returns whether a step that began at this time has been interrupted, or has run for too long. */
static bool must_stop(const step *s, int64_t began_ns) {
    if (s->interrupt && atomic_load_explicit(s->interrupt, memory_order_relaxed) != s->resting)
        return true;
    return s->longest_ns && now_ns() - began_ns > s->longest_ns;
}

/* Runs all the operations on one step. Returns STEP_DONE, STEP_DROPPED if the step was interrupted,
 * or STEP_NO_MEMORY. At least one stage is run, so a step that is always interrupted still ends. */
EXPORT int lw_forward(runner *r, const op *ops, int op_count, step *s) {
    pass p = {.runner = r, .step = s};
    pool_spare_core(r->pool, s->spare_core_ns);
    for (int i = 0; i < s->span_count; i++)
        p.rows += s->spans[i].count;
    const size_t bytes = s->span_count * (sizeof(span) + sizeof(int)) + p.rows * sizeof(row_place);
    if (!(p.spans = reserve_scratch(&r->places, bytes)))
        return STEP_NO_MEMORY;
    p.places = (row_place *)(p.spans + s->span_count);
    p.first_rows = (int *)(p.places + p.rows);
    if (!go_on_from(&p, ops, ops + s->next_op))
        return STEP_NO_MEMORY;

    const int64_t began_ns = now_ns();
    while (p.op < ops + op_count && p.rows) {
        if (p.op > ops + s->next_op && must_stop(s, began_ns)) {
            s->next_op = (int32_t)(p.op - ops);
            return STEP_DROPPED;
        }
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

/* Keeps one of a runner's helper threads on the CPUs of a mask. */
EXPORT void lw_runner_place(runner *r, int thread, const void *cpu_mask, size_t mask_bytes) {
    pool_place(r->pool, thread, cpu_mask, mask_bytes);
}

/* Stops a runner's threads, and frees it with its scratch memory. */
EXPORT void lw_runner_destroy(runner *r) {
    pool_destroy(r->pool);
    free(r->places.data);
    free(r->routing.data);
    free(r->products.data);
    free(r->quantised.data);
    free(r->tiles.data);
    free(r->partials.data);
    free(r);
}
