/* These kernels compute attention over paged keys and values, one stretch of positions at a
 * time. */
#pragma once

#include "cache.h"

/* A tile of few queries has registers to spare for twice as many vectors. */
enum { WIDE_VECTORS = MIN(2 * ATTENTION_VECTORS, PAGE_TOKENS / LANES) };
typedef float score_row[STRETCH];

/* Computes each query's scaled dot product with the keys of `vectors` * LANES positions from `at`,
 * and prefetches `upcoming`. Each vector lane is one position. */
INLINE void compute_scores(const query_tile *tile, const char *keys, const char *upcoming,
                           score_row scores[], int at, const int queries, const int vectors,
                           const int type) {
    const int in_page = at % PAGE_TOKENS;
    vf sum[TILE_QUERIES][WIDE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sum[q][v] =
        (vf){0};
    for (int d = 0; d < tile->head_dim; d++) {
        vf key[WIDE_VECTORS];
        __builtin_prefetch(upcoming + d * PAGE_TOKENS * item_bytes(type), 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) key[v] =
            load_keys(keys, tile->head_dim, d, in_page + v * LANES, type);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
            sum[q][v] = vf_fma(key[v], vf_splat(tile->query[q][d]), sum[q][v]);
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        vf_store(scores[q] + at + v * LANES, sum[q][v] * tile->scale);
}

/* Turns the scores in [oldest, visible) into weights, and the rest up to `length` into zeros. The
 * weights are not yet divided by their sum, which goes to `total`. The highest score goes to
 * `peak`. */
static void softmax(float *scores, int oldest, int visible, int length, float *peak, float *total) {
    vf peaks = vf_splat(-INFINITY), totals = {0};
    for (int i = 0; i < MIN(oldest, length); i += LANES)
        vf_store(scores + i, vf_select(LANE_NUMBERS + i >= oldest, vf_load(scores + i), peaks));
    for (int i = MAX(visible, 0) / LANES * LANES; i < length; i += LANES)
        vf_store(scores + i, vf_select(LANE_NUMBERS + i < visible, vf_load(scores + i), peaks));
    for (int i = 0; i < length; i += LANES)
        peaks = vf_max(peaks, vf_load(scores + i));
    const float highest = vf_max_lane(peaks);
    for (int i = 0; i < length; i += LANES) {
        vf weights = vf_exp(vf_load(scores + i) - highest);
        vf_store(scores + i, weights);
        totals += weights;
    }
    *peak = highest;
    *total = vf_sum_lanes(totals);
}

/* Adds one page's weighted values to each query's sum, for `vectors` * LANES dimensions from `d`,
 * and prefetches `upcoming`. Each vector lane is one dimension. */
INLINE void accumulate_values(partial_attention *out, const char *values, const char *upcoming,
                              int head_dim, int d, score_row weights[], int at, int count,
                              const int queries, const int vectors, const int type) {
    vf sum[TILE_QUERIES][WIDE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sum[q][v] =
        at ? vf_load(out->sum[q] + d + v * LANES) : (vf){0};
    for (int i = 0; i < count; i++) {
        vf value[WIDE_VECTORS];
        __builtin_prefetch(upcoming + (d * PAGE_TOKENS + i * vectors * LANES) * item_bytes(type), 0,
                           2);
        UNROLL for (int v = 0; v < vectors; v++) value[v] =
            load_values(values, head_dim, d + v * LANES, i, type);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
            sum[q][v] = vf_fma(value[v], vf_splat(weights[q][at + i]), sum[q][v]);
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        vf_store(out->sum[q] + d + v * LANES, sum[q][v]);
}

/* Returns the keys of the page that holds `position`, for the tile's KV head. */
INLINE const char *page_keys(const query_tile *tile, int position, const int type) {
    return tile->head +
           tile->pages[position / PAGE_TOKENS] * 2 * half_page_bytes(type, tile->head_dim);
}

/* Returns the values of the page that holds `position`, for the tile's KV head. */
INLINE const char *page_values(const query_tile *tile, int position, const int type) {
    return page_keys(tile, position, type) + half_page_bytes(type, tile->head_dim);
}

/* Does the work of `attend`, for a number of queries and a KV type that are known at compile time.
 * Pages before the tile's window are skipped. Their weights would be 0, so no sum changes. */
INLINE void attend_queries(const query_tile *tile, int stretch, partial_attention *out,
                           const int queries, const int type) {
    const int vectors = queries <= TILE_QUERIES / 2 ? WIDE_VECTORS : ATTENTION_VECTORS,
              span = vectors * LANES;
    const int first = MAX(stretch * STRETCH, tile->oldest[0] / PAGE_TOKENS * PAGE_TOKENS),
              end = tile->visible[queries - 1], head_dim = tile->head_dim;
    const int length = MIN(end, (stretch + 1) * STRETCH) - first;
    _Alignas(64) score_row scores[TILE_QUERIES];

    for (int at = 0; at < length; at += span) {
        const int next = at - at % PAGE_TOKENS + PAGE_TOKENS;
        compute_scores(tile, page_keys(tile, first + at, type),
                       next < length ? page_keys(tile, first + next, type)
                                     : page_values(tile, first, type),
                       scores, at, queries, vectors, type);
    }
    for (int q = 0; q < queries; q++)
        softmax(scores[q], tile->oldest[q] - first, tile->visible[q] - first, length, &out->peak[q],
                &out->total[q]);
    for (int at = 0; at < length; at += PAGE_TOKENS) {
        const int next = at + PAGE_TOKENS, count = MIN(length - at, PAGE_TOKENS);
        const char *values = page_values(tile, first + at, type);
        const char *upcoming = next < length
                                   ? page_values(tile, first + next, type)
                                   : page_keys(tile, first + next < end ? first + next : 0, type);
        int d = 0;
        for (; d + span <= head_dim; d += span)
            accumulate_values(out, values, upcoming, head_dim, d, scores, at, count, queries,
                              vectors, type);
        for (; d < head_dim; d += LANES)
            accumulate_values(out, values, upcoming, head_dim, d, scores, at, count, queries, 1,
                              type);
    }
}

/* Computes a tile's attention over one stretch of positions. */
static void attend(const query_tile *tile, int stretch, partial_attention *out) {
    UNROLL for (int type = KV_F16; type <= KV_Q8; type++) /* one copy for each type and count */
        UNROLL for (int n = 1; n <= TILE_QUERIES;
                    n++) if (type == tile->kv_type && n == tile->count)
            attend_queries(tile, stretch, out, n, type);
}

/* Folds a later stretch's attention into the running result, rescaling both to the higher peak. */
static void merge(const query_tile *tile, int stretch, partial_attention *into,
                  const partial_attention *next) {
    for (int q = 0; q < tile->count; q++) {
        if (tile->visible[q] <= stretch * STRETCH)
            continue;
        const float peak = into->peak[q] > next->peak[q] ? into->peak[q] : next->peak[q];
        const vf old = vf_exp(vf_splat(into->peak[q] - peak)),
                 new = vf_exp(vf_splat(next->peak[q] - peak));
        for (int d = 0; d < tile->head_dim; d += LANES)
            vf_store(into->sum[q] + d,
                     vf_fma(vf_load(next->sum[q] + d), new, vf_load(into->sum[q] + d) * old));
        into->total[q] = into->total[q] * old[0] + next->total[q] * new[0];
        into->peak[q] = peak;
    }
}
