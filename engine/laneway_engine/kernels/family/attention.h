/* These kernels compute attention over paged keys and values, one stretch of positions at a
 * time. With a q16 cache, the queries and the weights are rounded to 16 bits too, and each sum of
 * products is exact. */
#pragma once

#include "softmax.h"

/* A tile of few queries has registers to spare for twice as many vectors. */
enum { WIDE_VECTORS = MIN(2 * ATTENTION_VECTORS, PAGE_TOKENS / LANES) };

/* These are a tile's queries in the form that is multiplied, and the factors of their scores. */
typedef struct {
    const float *words[TILE_QUERIES];
    float scale[TILE_QUERIES];
} ready_queries;

/* A running sum is of integers for q16, and of floats otherwise. The compiler drops the unused one.
 * Casting one to the other in a loop would make GCC copy every sum in every turn. */
typedef struct {
    vf floats;
    vi integers;
} running_sum;

/* Adds to `sum` the products of each vector lane of `items` with the word at `factor`. For q16,
 * both are pairs of integers. */
INLINE void add_products(running_sum *sum, vf items, const float *factor, const int type) {
    int32_t word;
    memcpy(&word, factor, sizeof word);
    if (type == KV_Q16)
        sum->integers = add_pair_products(sum->integers, (vi)items, vi_splat(word));
    else
        sum->floats = vf_fma(items, vf_splat(*factor), sum->floats);
}

/* Returns the address of the scales of a q16 half page, from position `in_page` on. */
INLINE const float *q16_scales(const char *half, int head_dim, int in_page) {
    return (const float *)(half + scale_offset(head_dim, 0, in_page, KV_Q16));
}

/* Prefetches what one turn of a loop will load from a later half page: `count` vector lanes' items
 * from `first` on. */
INLINE void prefetch_items(const char *half, int first, const int count, const int type) {
    const int size = lane_items(type) * item_bytes(type);
    for (int i = 0; i < count * size; i += 64)
        __builtin_prefetch(half + first * size + i);
}

/* Computes each query's scaled dot product with the keys of `vectors` * LANES positions from `at`,
 * and prefetches `upcoming`. Each vector lane is one position. */
INLINE void compute_scores(const ready_queries *ready, const char *keys, const char *upcoming,
                           int head_dim, score_row scores[], int at, const int queries,
                           const int vectors, const int type) {
    const int in_page = at % PAGE_TOKENS;
    running_sum sum[TILE_QUERIES][WIDE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) sum[q][v] =
        (running_sum){0};
    for (int d = 0; d < head_dim / lane_items(type); d++) {
        vf key[WIDE_VECTORS];
        prefetch_items(upcoming, d * PAGE_TOKENS + in_page, vectors * LANES, type);
        UNROLL for (int v = 0; v < vectors; v++) key[v] =
            load_keys(keys, head_dim, d, in_page + v * LANES, type);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
            add_products(&sum[q][v], key[v], ready->words[q] + d, type);
    }
    UNROLL for (int v = 0; type == KV_Q16 && v < vectors; v++) {
        const vf scales = vf_load(q16_scales(keys, head_dim, in_page + v * LANES));
        __builtin_prefetch(q16_scales(upcoming, head_dim, in_page + v * LANES));
        UNROLL for (int q = 0; q < queries; q++) sum[q][v].floats =
            vf_from_ints(sum[q][v].integers) * scales;
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
        vf_store(scores[q] + at + v * LANES, sum[q][v].floats * ready->scale[q]);
}

/* Adds one page's weighted values to each query's sum, for `vectors` * LANES dimensions from `d`,
 * and prefetches `upcoming`. Each vector lane is one dimension. */
INLINE void accumulate_values(partial_attention *out, const char *values, const char *upcoming,
                              int head_dim, int d, score_row weights[], int at, int count,
                              const int queries, const int vectors, const int type) {
    running_sum sum[TILE_QUERIES][WIDE_VECTORS];
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) {
        const float *before = out->sum[q] + d + v * LANES;
        sum[q][v] = at ? (running_sum){vf_load(before), (vi)vu_load((const uint32_t *)before)}
                       : (running_sum){0};
    }
    for (int i = 0; i < CEIL_DIV(count, lane_items(type)); i++) {
        vf value[WIDE_VECTORS];
        prefetch_items(upcoming, d * PAGE_TOKENS / lane_items(type) + i * vectors * LANES,
                       vectors * LANES, type);
        UNROLL for (int v = 0; v < vectors; v++) value[v] =
            load_values(values, head_dim, d + v * LANES, i, type);
        UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++)
            add_products(&sum[q][v], value[v], weights[q] + at / lane_items(type) + i, type);
    }
    UNROLL for (int q = 0; q < queries; q++) UNROLL for (int v = 0; v < vectors; v++) vf_store(
        out->sum[q] + d + v * LANES, type == KV_Q16 ? (vf)sum[q][v].integers : sum[q][v].floats);
}

/* Returns the keys of the page that holds `position`, for the tile's KV head. */
INLINE const char *page_keys(const query_tile *tile, int position, const int type) {
    return tile->head +
           tile->pages[position / PAGE_TOKENS] * 2 * half_page_bytes(type, tile->head_dim);
}

/* Returns the first position that is read of a tile's stretch. Pages before the tile's window are
 * skipped. Their weights would be 0, so no sum changes. */
INLINE int first_position(tile_stretch at) {
    return MAX(at.stretch * STRETCH, at.tile->oldest[0] / PAGE_TOKENS * PAGE_TOKENS);
}

/* Lists half pages in the order of their use: the keys and then the values of `pages` pages, and
 * the first keys of the `next` work, which may lie past its tile's end. */
INLINE void list_halves(const char *halves[], tile_stretch now, int pages, tile_stretch next,
                        const int type) {
    for (int i = 0; i < pages; i++) {
        halves[i] = page_keys(now.tile, first_position(now) + i * PAGE_TOKENS, type);
        halves[pages + i] = halves[i] + half_page_bytes(type, now.tile->head_dim);
    }
    const int last = next.tile->visible[next.tile->count - 1] - 1;
    halves[2 * pages] = page_keys(next.tile, MIN(first_position(next), last), type);
}

/* Does the work of `attend`, for a number of queries and a KV type that are known at compile time.
 */
INLINE void attend_queries(tile_stretch now, tile_stretch next, partial_attention *out,
                           const int queries, const int type) {
    const query_tile *tile = now.tile;
    const int vectors = queries <= TILE_QUERIES / 2 ? WIDE_VECTORS : ATTENTION_VECTORS,
              span = vectors * LANES, first = first_position(now), head_dim = tile->head_dim;
    const int length = MIN(tile->visible[queries - 1], (now.stretch + 1) * STRETCH) - first,
              pages = CEIL_DIV(length, PAGE_TOKENS);
    const char *keys[2 * STRETCH / PAGE_TOKENS + 1], **values = keys + pages;
    list_halves(keys, now, pages, next, type);
    _Alignas(64) score_row scores[TILE_QUERIES], value_scales;
    _Alignas(64) float rounded[TILE_QUERIES][MAX_HEAD_DIM / 2];
    float steps[TILE_QUERIES];
    ready_queries ready;
    UNROLL for (int q = 0; q < queries; q++) {
        ready.words[q] = type == KV_Q16 ? rounded[q] : tile->query[q];
        ready.scale[q] =
            tile->scale *
            (type == KV_Q16 ? round_key_to_q16(rounded[q], tile->query[q], head_dim) : 1);
    }
    for (int page = 0; type == KV_Q16 && page < pages; page++)
        prefetch_items((const char *)q16_scales(values[page], head_dim, 0), 0, PAGE_TOKENS, type);

    for (int at = 0; at < length; at += span)
        compute_scores(&ready, keys[at / PAGE_TOKENS], keys[at / PAGE_TOKENS + 1], head_dim, scores,
                       at, queries, vectors, type);
    for (int page = 0; type == KV_Q16 && page < pages; page++)
        memcpy(value_scales + page * PAGE_TOKENS, q16_scales(values[page], head_dim, 0),
               PAGE_TOKENS * sizeof(float));
    for (int q = 0; q < queries; q++)
        out->peak[q] =
            mask_scores(scores[q], tile->oldest[q] - first, tile->visible[q] - first, length);
    for (int q = 0; q < queries; q++)
        if (type == KV_Q16)
            steps[q] = weigh_for_q16(scores[q], value_scales, length, out->peak[q], &out->total[q]);
        else
            out->total[q] = weigh(scores[q], length, out->peak[q]);
    for (int q = 0; type == KV_Q16 && q < queries; q++)
        round_to_i16(scores[q], scores[q], length, steps[q]);
    for (int at = 0; at < length; at += PAGE_TOKENS) {
        const int count = MIN(length - at, PAGE_TOKENS);
        const char *half = values[at / PAGE_TOKENS], *upcoming = values[at / PAGE_TOKENS + 1];
        int d = 0;
        for (; d + span <= head_dim; d += span)
            accumulate_values(out, half, upcoming, head_dim, d, scores, at, count, queries, vectors,
                              type);
        for (; d < head_dim; d += LANES)
            accumulate_values(out, half, upcoming, head_dim, d, scores, at, count, queries, 1,
                              type);
    }
    for (int q = 0; type == KV_Q16 && q < queries; q++)
        for (int d = 0; d < head_dim; d += LANES)
            vf_store(out->sum[q] + d, vf_from_ints((vi)vf_load(out->sum[q] + d)) * steps[q]);
}

/* Does the work of `attend`, for a KV type that is known at compile time. */
INLINE void attend_as(tile_stretch now, tile_stretch next, partial_attention *out, const int type) {
    UNROLL for (int n = 1; n <= TILE_QUERIES; n++) /* one copy for each count */
        if (n == now.tile->count) attend_queries(now, next, out, n, type);
}

/* Computes a tile's attention over one stretch of positions, and prefetches for the `next` call. */
static void attend(tile_stretch now, tile_stretch next, partial_attention *out) {
    switch (now.tile->kv_type) {
    case KV_F16:
        attend_as(now, next, out, KV_F16);
        break;
    case KV_F32:
        attend_as(now, next, out, KV_F32);
        break;
    case KV_Q8:
        attend_as(now, next, out, KV_Q8);
        break;
    case KV_Q16:
        attend_as(now, next, out, KV_Q16);
    }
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
