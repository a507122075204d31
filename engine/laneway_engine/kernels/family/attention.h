/* Attention over paged f16 keys and values, one stretch of positions at a time. */
#pragma once

#include "vector.h"

/* A tile of few queries has registers to spare for twice as many vectors. */
enum { WIDE_VECTORS = MIN(2 * ATTENTION_VECTORS, PAGE_TOKENS / LANES) };
typedef float score_row[STRETCH];

/* Values stay finite: a query's masked positions take part with a weight of 0. */
INLINE vf clamp_to_f16(vf v) { return vf_min(vf_max(v, vf_splat(-65504)), vf_splat(65504)); }

static void remember(uint16_t *page, int slot, const float *key, const float *value, int head_dim) {
    uint16_t *values = page + (PAGE_TOKENS + slot) * head_dim, halves[MAX_HEAD_DIM];
    for (int d = 0; d < head_dim; d += LANES) {
        vf_store_f16(halves + d, clamp_to_f16(vf_load(key + d)));
        vf_store_f16(values + d, clamp_to_f16(vf_load(value + d)));
    }
    for (int d = 0; d < head_dim; d++)
        page[d * PAGE_TOKENS + slot] = halves[d];
}

/* Scores for `vectors` * LANES positions: a lane is a position. */
INLINE void score(const query_tile *tile, const uint16_t *keys, const uint16_t *upcoming,
                  score_row scores[], int at, const int queries, const int vectors) {
    vf sum[TILE_QUERIES][WIDE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sum[q][v] =
        (vf){0};
    for (int d = 0; d < tile->head_dim; d++) {
        vf key[WIDE_VECTORS];
        __builtin_prefetch(upcoming + d * PAGE_TOKENS, 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) key[v] =
            vf_load_f16(keys + d * PAGE_TOKENS + v * LANES);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
            sum[q][v] = vf_fma(key[v], vf_splat(tile->query[q][d]), sum[q][v]);
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        vf_store(scores[q] + at + v * LANES, sum[q][v] * tile->scale);
}

/* Turns the first `visible` scores into weights, and the rest up to `length` into zeros. */
INLINE void weigh(float *scores, int visible, int length, float *peak, float *total) {
    const int whole = visible / LANES * LANES;
    vf peaks = vf_splat(-INFINITY), totals = {0};
    for (int i = whole; i < length; i += LANES)
        vf_store(scores + i, vf_select(LANE_NUMBERS + i < visible, vf_load(scores + i), peaks));
    for (int i = 0; i < length; i += LANES)
        peaks = vf_max(peaks, vf_load(scores + i));
    const float highest = vf_peak(peaks);
    for (int i = 0; i < length; i += LANES) {
        vf weights = vf_exp(vf_load(scores + i) - highest);
        vf_store(scores + i, weights);
        totals += weights;
    }
    *peak = highest;
    *total = vf_total(totals);
}

/* Adds one page's values to `vectors` * LANES dimensions from `d`: a lane is a dimension. */
INLINE void blend(partial *out, const uint16_t *values, const uint16_t *upcoming, int head_dim,
                  int d, score_row weights[], int at, int count, const int queries,
                  const int vectors) {
    vf sum[TILE_QUERIES][WIDE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sum[q][v] =
        at ? vf_load(out->sum[q] + d + v * LANES) : (vf){0};
    for (int i = 0; i < count; i++) {
        vf value[WIDE_VECTORS];
        __builtin_prefetch(upcoming + d * PAGE_TOKENS + i * vectors * LANES, 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) value[v] =
            vf_load_f16(values + i * head_dim + d + v * LANES);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
            sum[q][v] = vf_fma(value[v], vf_splat(weights[q][at + i]), sum[q][v]);
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        vf_store(out->sum[q] + d + v * LANES, sum[q][v]);
}

INLINE const uint16_t *keys_at(const query_tile *tile, int position) {
    return tile->head + tile->pages[position / PAGE_TOKENS] * page_halves(tile->head_dim);
}

INLINE const uint16_t *values_at(const query_tile *tile, int position) {
    return keys_at(tile, position) + PAGE_TOKENS * tile->head_dim;
}

INLINE void attend_queries(const query_tile *tile, int stretch, partial *out, const int queries) {
    const int vectors = queries <= TILE_QUERIES / 2 ? WIDE_VECTORS : ATTENTION_VECTORS,
              span = vectors * LANES;
    const int first = stretch * STRETCH, end = tile->visible[queries - 1],
              head_dim = tile->head_dim;
    const int length = MIN(end - first, STRETCH);
    _Alignas(64) score_row scores[TILE_QUERIES];

    for (int at = 0; at < length; at += span) {
        const int next = at - at % PAGE_TOKENS + PAGE_TOKENS;
        score(tile, keys_at(tile, first + at) + at % PAGE_TOKENS,
              next < length ? keys_at(tile, first + next) : values_at(tile, first), scores, at,
              queries, vectors);
    }
    for (int q = 0; q < queries; q++) {
        const int visible = MIN(tile->visible[q] - first, STRETCH);
        weigh(scores[q], visible > 0 ? visible : 0, length, &out->peak[q], &out->total[q]);
    }
    for (int at = 0; at < length; at += PAGE_TOKENS) {
        const int next = at + PAGE_TOKENS, count = MIN(length - at, PAGE_TOKENS);
        const uint16_t *values = values_at(tile, first + at);
        const uint16_t *upcoming = next < length
                                       ? values_at(tile, first + next)
                                       : keys_at(tile, first + next < end ? first + next : 0);
        int d = 0;
        for (; d + span <= head_dim; d += span)
            blend(out, values, upcoming, head_dim, d, scores, at, count, queries, vectors);
        for (; d < head_dim; d += LANES)
            blend(out, values, upcoming, head_dim, d, scores, at, count, queries, 1);
    }
}

static void attend(const query_tile *tile, int stretch, partial *out) {
    UNROLL for (int n = 1; n <= TILE_QUERIES; n++) /* one copy of the loops for each count */
        if (n == tile->count) attend_queries(tile, stretch, out, n);
}

/* Folds a later stretch into the running result. */
static void merge(const query_tile *tile, int stretch, partial *into, const partial *next) {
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
