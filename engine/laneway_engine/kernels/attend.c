/* A step's attention is divided into tasks for the thread pool.
 *
 * A task is usually a bundle of neighbouring tiles of queries, which go through the positions
 * together. So the tiles of one prompt, and those of streams that share a prefix, find their keys
 * and values in the core's cache. With too few tiles to keep the threads busy, as when one sequence
 * decodes, a task is one stretch of a tile: up to STRETCH positions. Stretches merge in the same
 * order either way. */
#include "attend.h"

#include <math.h>
#include <stdlib.h>

enum { TASKS_PER_THREAD = 4, BUNDLE_TILES = 8 };

/* All the tasks of one attention operation share this context. */
typedef struct {
    const family *family;
    const query_tile *tiles;
    partial_attention *partials; /* [tile][stretch], when tasks are stretches */
    int stretches;               /* of the tile that has the most */
    int count, bundle;           /* the tiles in all, and in a bundle */
} attention_work;

/* Returns the index of the earliest stretch of positions that the tile's queries see. */
static int first_stretch(const query_tile *tile) { return tile->oldest[0] / STRETCH; }

/* Returns how many stretches of positions the tile's queries see. */
static int count_stretches(const query_tile *tile) {
    return CEIL_DIV(tile->visible[tile->count - 1], STRETCH) - first_stretch(tile);
}

/* Writes each query's output: its weighted sum of values, divided by the total of its weights. */
static void write_normalised(const query_tile *tile, const partial_attention *result) {
    for (int q = 0; q < tile->count; q++) {
        const float share = 1 / (result->total[q] + expf(tile->sink[q] - result->peak[q]));
        for (int d = 0; d < tile->head_dim; d++)
            tile->out[q][d] = result->sum[q][d] * share;
    }
}

/* Computes a bundle's whole attention, merging each tile's stretches in order as it goes. */
static void attend_bundle_task(const void *context, int task) {
    const attention_work *work = context;
    const query_tile *tiles = &work->tiles[task * work->bundle];
    const int count = MIN(work->bundle, work->count - task * work->bundle);
    partial_attention results[BUNDLE_TILES], next;
    for (int i = 0; i < work->stretches; i++)
        for (int t = 0; t < count; t++) {
            if (i >= count_stretches(&tiles[t]))
                continue;
            const int stretch = first_stretch(&tiles[t]) + i;
            const query_tile *following = &tiles[(t + 1) % count];
            work->family->attend(
                (tile_stretch){&tiles[t], stretch},
                (tile_stretch){following, first_stretch(following) + i + (t + 1 == count)},
                i ? &next : &results[t]);
            if (i)
                work->family->merge(&tiles[t], stretch, &results[t], &next);
        }
    for (int t = 0; t < count; t++)
        write_normalised(&tiles[t], &results[t]);
}

/* Computes one tile's attention over one stretch, for merge_stretches_task to finish. */
static void attend_stretch_task(const void *context, int task) {
    const attention_work *work = context;
    const query_tile *tile = &work->tiles[task / work->stretches];
    const int stretch = first_stretch(tile) + task % work->stretches;
    if (task % work->stretches < count_stretches(tile))
        work->family->attend((tile_stretch){tile, stretch}, (tile_stretch){tile, stretch + 1},
                             &work->partials[task]);
}

/* Merges the results of one tile's stretches in order, and writes its outputs. */
static void merge_stretches_task(const void *context, int task) {
    const attention_work *work = context;
    const query_tile *tile = &work->tiles[task];
    partial_attention *partials = &work->partials[task * work->stretches];
    for (int i = 1; i < count_stretches(tile); i++)
        work->family->merge(tile, first_stretch(tile) + i, partials, &partials[i]);
    write_normalised(tile, partials);
}

/* Sets which positions a tile's query `q` sees, from its own `position` in the span `s`. */
static void set_reach(query_tile *tile, int q, const op *o, const span *s, int position) {
    const int end = s->position + s->count;
    const int before = !o->window ? end : o->two_way ? o->window / 2 : o->window - 1;
    tile->oldest[q] = MAX(0, position - before);
    tile->visible[q] = MIN(end, position + 1 + (o->two_way ? before : 0));
}

/* Writes tiles, from `tile` on, for those of a span's queries that read one KV head. The span
 * starts at `row`. Returns the end of the tiles written. */
static query_tile *add_tiles(query_tile *tile, const op *o, const span *s, int row, int kv_head) {
    const int group = o->out.pieces / o->kv_heads, queries = s->count * group;
    for (int first = 0; first < queries; first += TILE_QUERIES, tile++) {
        *tile = (query_tile){.count = MIN(queries - first, TILE_QUERIES),
                             .head_dim = o->out.width,
                             .kv_type = o->kv_type,
                             .scale = o->scale,
                             .head = page_address(o, kv_head, 0),
                             .pages = s->pages[o->page_table]};
        for (int q = 0; q < tile->count; q++) {
            const int token = (first + q) / group, head = kv_head * group + (first + q) % group;
            tile->query[q] = piece_address(o->in[0], row + token, head);
            tile->out[q] = piece_address(o->out, row + token, head);
            tile->sink[q] = o->vector[0] ? o->vector[0][head] : -INFINITY;
            set_reach(tile, q, o, s, s->position + token);
        }
    }
    return tile;
}

/* Orders two spans by their first pages, which are the same if they share a prefix. */
static int compare_first_pages(const void *a, const void *b) {
    return (*(const span *const *)a)->pages[0][0] - (*(const span *const *)b)->pages[0][0];
}

bool attend_rows(const pass *p) {
    const op *o = p->op;
    const step *s = p->step;
    runner *r = p->runner;
    const size_t most =
        (size_t)p->rows * o->out.pieces / TILE_QUERIES + (size_t)s->span_count * o->kv_heads;
    query_tile *tiles = reserve_scratch(&r->tiles, most * sizeof *tiles), *end = tiles;
    if (!tiles)
        return false;
    attention_work work = {.family = r->family, .tiles = tiles};
    const span *order[s->span_count];
    for (int i = 0; i < s->span_count; i++)
        order[i] = &p->spans[i];
    qsort(order, s->span_count, sizeof *order, compare_first_pages);
    for (int kv_head = 0; kv_head < o->kv_heads; kv_head++)
        for (int i = 0; i < s->span_count; i++)
            end = add_tiles(end, o, order[i], p->first_rows[order[i] - p->spans], kv_head);
    for (const query_tile *tile = tiles; tile < end; tile++)
        work.stretches = MAX(work.stretches, count_stretches(tile));

    const int count = work.count = (int)(end - tiles), tasks = TASKS_PER_THREAD * s->threads;
    if (work.stretches <= 1 || s->threads == 1 || count >= tasks) {
        work.bundle = MAX(1, MIN(count / tasks, BUNDLE_TILES));
        run_on_threads(p, CEIL_DIV(count, work.bundle), attend_bundle_task, &work);
        return true;
    }
    if (!(work.partials = reserve_scratch(&r->partials, (size_t)count * work.stretches *
                                                            sizeof(partial_attention))))
        return false;
    run_on_threads(p, count * work.stretches, attend_stretch_task, &work);
    run_on_threads(p, count, merge_stretches_task, &work);
    return true;
}
