/* Divides a step's attention into tasks.
 *
 * A task is usually a whole tile of queries. With too few tiles to keep the threads busy, as when
 * one stream decodes, it is one stretch of a tile. Stretches merge in the same order either way. */
#include "attend.h"

enum { TILES_A_THREAD = 4 };

typedef struct {
    const family *family;
    const query_tile *tiles;
    partial *partials; /* [tile][stretch], when tasks are stretches */
    int stretches;     /* of the tile that has the most */
} attention_job;

static int first_stretch(const query_tile *tile) { return tile->oldest[0] / STRETCH; }

static int stretches_of(const query_tile *tile) {
    return CEIL_DIV(tile->visible[tile->count - 1], STRETCH) - first_stretch(tile);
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
    const int first = first_stretch(tile);
    job->family->attend(tile, first, &result);
    for (int stretch = first + 1; stretch < first + stretches_of(tile); stretch++) {
        job->family->attend(tile, stretch, &next);
        job->family->merge(tile, stretch, &result, &next);
    }
    write_out(tile, &result);
}

static void stretch_task(const void *context, int task) {
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[task / job->stretches];
    if (task % job->stretches < stretches_of(tile))
        job->family->attend(tile, first_stretch(tile) + task % job->stretches,
                            &job->partials[task]);
}

static void merge_task(const void *context, int task) {
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[task];
    partial *partials = &job->partials[task * job->stretches];
    for (int i = 1; i < stretches_of(tile); i++)
        job->family->merge(tile, first_stretch(tile) + i, partials, &partials[i]);
    write_out(tile, partials);
}

/* Tiles for the queries of one span, which starts at `row`, that read one KV head. */
static query_tile *add_tiles(query_tile *tile, const op *o, const span *s, int row, int kv_head) {
    const int group = o->heads / o->kv_heads, queries = s->count * group;
    const int unwanted = o->wanted_only ? (s->count - s->wanted) * group : 0;
    for (int first = unwanted; first < queries; first += TILE_QUERIES, tile++) {
        *tile = (query_tile){.count = MIN(queries - first, TILE_QUERIES),
                             .head_dim = o->head_dim,
                             .kv_type = o->kv_type,
                             .scale = o->scalar,
                             .head = page_of(o, kv_head, 0),
                             .pages = s->pages};
        for (int q = 0; q < tile->count; q++) {
            const int token = (first + q) / group,
                      at = (kv_head * group + (first + q) % group) * o->head_dim;
            tile->query[q] = row_of(o->in, row + token) + at;
            tile->out[q] = row_of(o->out, row + token) + at;
            tile->visible[q] = s->position + token + 1;
            tile->oldest[q] = o->window ? MAX(0, tile->visible[q] - o->window) : 0;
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
    for (int i = 0, row = 0; i < s->span_count; row += s->spans[i++].count)
        for (int kv_head = 0; kv_head < o->kv_heads; kv_head++)
            end = add_tiles(end, o, &s->spans[i], row, kv_head);
    for (const query_tile *tile = tiles; tile < end; tile++)
        job.stretches = MAX(job.stretches, stretches_of(tile));

    const int count = (int)(end - tiles);
    if (job.stretches <= 1 || s->threads == 1 || count >= TILES_A_THREAD * s->threads) {
        pool_run(r->pool, s->threads, count, tile_task, &job);
        return true;
    }
    if (!(job.partials = reserve(&r->partials, (size_t)count * job.stretches * sizeof(partial))))
        return false;
    pool_run(r->pool, s->threads, count * job.stretches, stretch_task, &job);
    pool_run(r->pool, s->threads, count, merge_task, &job);
    return true;
}
