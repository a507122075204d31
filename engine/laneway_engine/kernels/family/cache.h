/* These kernels write and read keys and values, in each of the KV cache's types. kernels.h has the
 * layout. `in_page` is a position's index within its page. */
#pragma once

#include "vector.h"

/* Returns the byte offset, in a half page, of the scale for dimension `d` of one position. */
INLINE size_t scale_offset(int head_dim, int d, int in_page, const int type) {
    const int block = type == KV_Q8 ? d / BLOCK : 0;
    return PAGE_TOKENS * head_dim * item_bytes(type) +
           (block * PAGE_TOKENS + in_page) * sizeof(float);
}

/* Returns how many numbers each vector lane multiplies at once. */
INLINE int lane_items(int type) { return type == KV_Q16 ? 2 : 1; }

/* Returns the largest magnitude among `count` floats. */
INLINE float find_peak(const float *in, int count) {
    vf peaks = {0};
    for (int i = 0; i < count; i += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(in + i)));
    return vf_max_lane(peaks);
}

/* Writes `count` floats as 16-bit multiples of `step`. `out` may be `in`. */
INLINE void round_to_i16(void *out, const float *in, int count, float step) {
    const float inverse = step > 1e-30f ? 1 / step : 0;
    for (int i = 0; i < count; i += 2 * LANES) {
        const vf second = i + LANES < count ? vf_load(in + i + LANES) : (vf){0};
        store_i16((int16_t *)out + i, vf_round(vf_load(in + i) * inverse),
                  vf_round(second * inverse));
    }
}

/* Quantises a key or a query for q16, and returns its scale. */
INLINE float round_key_to_q16(void *out, const float *in, int head_dim) {
    vf squares = {0};
    for (int d = 0; d < head_dim; d += LANES)
        squares = vf_fma(vf_load(in + d), vf_load(in + d), squares);
    const float by_peak = find_peak(in, head_dim) * (1.0f / INT16_MAX),
                by_norm = sqrtf(vf_sum_lanes(squares)) * (1.0f / Q16_NORM);
    const float step = MAX(by_peak, by_norm);
    round_to_i16(out, in, head_dim, step);
    return step;
}

/* Quantises a value for q16, and returns its scale. */
INLINE float round_value_to_q16(void *out, const float *in, int head_dim) {
    const float step = find_peak(in, head_dim) * (1.0f / Q16_VALUE_LEVELS);
    round_to_i16(out, in, head_dim, step);
    return step;
}

/* Quantises `count` floats to 8 bits, with one scale for them all. */
INLINE void round_to_q8(int8_t *out, float *scale, const float *in, int count) {
    *scale = find_peak(in, count) * (1.0f / 127);
    const float inverse = *scale > 1e-18f ? 1 / *scale : 0;
    for (int i = 0; i < count; i += LANES) {
        const vi levels = vf_round(vf_load(in + i) * inverse);
        UNROLL for (int lane = 0; lane < LANES; lane++) out[i + lane] = (int8_t)levels[lane];
    }
}

/* Clamps to the finite range of f16. Cached values must stay finite, because a query's masked
 * positions take part with a weight of 0. */
INLINE vf clamp_to_f16(vf v) { return vf_min(vf_max(v, vf_splat(-65504)), vf_splat(65504)); }

/* Converts one key or value to the cache's type. Its numbers go end to end at `out`, and any scales
 * go into their `half` of the page. */
INLINE void convert_to_kv_type(void *out, char *half, int in_page, const float *in, int head_dim,
                               const int type) {
    if (type == KV_F32)
        memcpy(out, in, head_dim * sizeof *in);
    for (int d = 0; type == KV_F16 && d < head_dim; d += LANES)
        vf_store_f16((uint16_t *)out + d, clamp_to_f16(vf_load(in + d)));
    for (int d = 0; type == KV_Q8 && d < head_dim; d += BLOCK)
        round_to_q8((int8_t *)out + d, (float *)(half + scale_offset(head_dim, d, in_page, type)),
                    in + d, MIN(head_dim - d, BLOCK));
}

/* Does the work of `store_kv`, for a KV type that is known at compile time. */
INLINE void store_kv_as(char *keys, int in_page, const float *key, const float *value, int head_dim,
                        const int type) {
    const size_t size = item_bytes(type);
    char *values = keys + half_page_bytes(type, head_dim);
    _Alignas(64) char items[MAX_HEAD_DIM * sizeof(float)];
    if (type == KV_Q16) {
        const size_t scale = scale_offset(head_dim, 0, in_page, type);
        *(float *)(values + scale) = round_value_to_q16(items, value, head_dim);
        /* Another thread may be storing the other position of the pair. */
        char *pairs = values + (in_page / 2 * 2 * head_dim + in_page % 2) * size;
        for (int d = 0; d < head_dim; d++)
            memcpy(pairs + 2 * d * size, items + d * size, size);
        *(float *)(keys + scale) = round_key_to_q16(items, key, head_dim);
    } else {
        convert_to_kv_type(values + in_page * head_dim * size, values, in_page, value, head_dim,
                           type);
        convert_to_kv_type(items, keys, in_page, key, head_dim, type);
    }
    const size_t lane = lane_items(type) * size;
    for (int i = 0; i < head_dim / lane_items(type); i++)
        memcpy(keys + (i * PAGE_TOKENS + in_page) * lane, items + i * lane, lane);
}

/* Writes one position's key and value into a page of one KV head. */
static void store_kv(char *page, int in_page, const float *key, const float *value, int head_dim,
                     int kv_type) {
    UNROLL for (int type = KV_F16; type <= KV_Q16; type++) /* one copy for each type */
        if (type == kv_type) store_kv_as(page, in_page, key, value, head_dim, type);
}

/* Loads LANES consecutive numbers of a half page as floats, without any scale. For q16 it loads as
 * many pairs of integers, which are passed on as floats but never used as such. */
INLINE vf load_items(const char *half, int index, const int type) {
    if (type == KV_Q8)
        return vf_from_ints(vi_load_i8((const int8_t *)half + index));
    return type == KV_F16 ? vf_load_f16((const uint16_t *)half + index)
                          : vf_load((const float *)half + index);
}

/* Loads dimension `d`, or that pair of dimensions, of the keys of LANES positions from `in_page`.
 */
INLINE vf load_keys(const char *keys, int head_dim, int d, int in_page, const int type) {
    const vf items = load_items(keys, d * PAGE_TOKENS + in_page, type);
    return type == KV_Q8
               ? items * vf_load((const float *)(keys + scale_offset(head_dim, d, in_page, type)))
               : items;
}

/* Loads LANES dimensions, from `d`, of the value at position `in_page`, or at that pair. */
INLINE vf load_values(const char *values, int head_dim, int d, int in_page, const int type) {
    const vf items = load_items(values, in_page * head_dim + d, type);
    return type == KV_Q8
               ? items * *(const float *)(values + scale_offset(head_dim, d, in_page, type))
               : items;
}
