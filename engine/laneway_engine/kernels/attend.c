/* Divides a step's attention into tasks.
 *
 * A task is usually a whole tile of queries. With too few tiles to keep the threads busy, as when
 * one stream decodes, it is one stretch of a tile. Stretches merge in the same order either way. */
#include "forward.h"

enum { TILES_A_THREAD = 4 };

typedef struct {
    const family *family;
    const query_tile *tiles;
    partial *partials; /* [tile][stretch], when tasks are stretches */
    int stretches;     /* of the deepest tile */
} attention_job;

static int stretches_of(const query_tile *tile) {
    return CEIL_DIV(tile->visible[tile->count - 1], STRETCH);
}

static void write_out(const query_tile *tile, const partial *result) {
    for (int q = 0; q < tile->count; q++) {
        const float share = 1 / result->total[q];
        for (int d = 0; d < tile->head_dim; d++)
            tile->out[q][d] = result->sum[q][d] * share;
    }
}

static void tile_task(const void *context, int task) {
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[task];
    partial result, next;
    job->family->attend(tile, 0, &result);
    for (int stretch = 1; stretch < stretches_of(tile); stretch++) {
        job->family->attend(tile, stretch, &next);
        job->family->merge(tile, stretch, &result, &next);
    }
    write_out(tile, &result);
}

static void stretch_task(const void *context, int task) {
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[task / job->stretches];
    if (task % job->stretches < stretches_of(tile))
        job->family->attend(tile, task % job->stretches, &job->partials[task]);
}

static void merge_task(const void *context, int task) {
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[task];
    partial *partials = &job->partials[task * job->stretches];
    for (int stretch = 1; stretch < stretches_of(tile); stretch++)
        job->family->merge(tile, stretch, partials, &partials[stretch]);
    write_out(tile, partials);
}

/* Tiles for the queries of one span, which starts at `row`, that read one KV head. */
static query_tile *add_tiles(query_tile *tile, const op *o, const span *s, int row, int kv_head) {
    const int group = o->heads / o->kv_heads, queries = s->count * group;
    for (int first = 0; first < queries; first += TILE_QUERIES, tile++) {
        *tile = (query_tile){.count = MIN(queries - first, TILE_QUERIES),
                             .head_dim = o->head_dim,
                             .scale = o->scalar,
                             .head = kv_head_of(o, kv_head),
                             .pages = s->pages};
        for (int q = 0; q < tile->count; q++) {
            const int token = (first + q) / group,
                      at = (kv_head * group + (first + q) % group) * o->head_dim;
            tile->query[q] = row_of(o->in, row + token) + at;
            tile->out[q] = row_of(o->out, row + token) + at;
            tile->visible[q] = s->position + token + 1;
        }
    }
    return tile;
}

bool attend_rows(const pass *p) {
    const op *o = p->op;
    const step *s = p->step;
    runner *r = p->runner;
    const size_t most =
        (size_t)p->rows * o->heads / TILE_QUERIES + (size_t)s->span_count * o->kv_heads;
    query_tile *tiles = reserve(&r->tiles, most * sizeof *tiles), *end = tiles;
    if (!tiles)
        return false;
    attention_job job = {.family = r->family, .tiles = tiles};
    for (int i = 0, row = 0; i < s->span_count; row += s->spans[i++].count) {
        for (int kv_head = 0; kv_head < o->kv_heads; kv_head++)
            end = add_tiles(end, o, &s->spans[i], row, kv_head);
        if (stretches_of(end - 1) > job.stretches)
            job.stretches = stretches_of(end - 1);
    }

    const int count = (int)(end - tiles);
    if (job.stretches == 1 || s->threads == 1 || count >= TILES_A_THREAD * s->threads) {
        pool_run(r->pool, s->threads, count, tile_task, &job);
        return true;
    }
    if (!(job.partials = reserve(&r->partials, (size_t)count * job.stretches * sizeof(partial))))
        return false;
    pool_run(r->pool, s->threads, count * job.stretches, stretch_task, &job);
    pool_run(r->pool, s->threads, count, merge_task, &job);
    return true;
}
