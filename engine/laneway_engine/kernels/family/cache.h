/* These kernels write and read keys and values, in each of the KV cache's types. kernels.h has the
 * layout. `in_page` is a position's index within its page. */
#pragma once

#include "vector.h"

/* Returns the byte offset, in a q8 half page, of the scale for dimension `d` of one position. */
INLINE size_t scale_offset(int head_dim, int d, int in_page) {
    return PAGE_TOKENS * head_dim + (d / BLOCK * PAGE_TOKENS + in_page) * sizeof(float);
}

/* Quantises `count` floats to 8 bits, with one scale for them all. */
INLINE void round_to_q8(int8_t *out, float *scale, const float *in, int count) {
    vf peaks = {0};
    for (int i = 0; i < count; i += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(in + i)));
    *scale = vf_max_lane(peaks) * (1.0f / 127);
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
        round_to_q8((int8_t *)out + d, (float *)(half + scale_offset(head_dim, d, in_page)), in + d,
                    MIN(head_dim - d, BLOCK));
}

/* Does the work of `store_kv`, for a KV type that is known at compile time. */
INLINE void store_kv_as(char *keys, int in_page, const float *key, const float *value, int head_dim,
                        const int type) {
    const size_t size = item_bytes(type);
    char *values = keys + half_page_bytes(type, head_dim);
    _Alignas(64) char items[MAX_HEAD_DIM * sizeof(float)];
    convert_to_kv_type(values + in_page * head_dim * size, values, in_page, value, head_dim, type);
    convert_to_kv_type(items, keys, in_page, key, head_dim, type);
    for (int d = 0; d < head_dim; d++)
        memcpy(keys + (d * PAGE_TOKENS + in_page) * size, items + d * size, size);
}

/* Writes one position's key and value into a page of one KV head. */
static void store_kv(char *page, int in_page, const float *key, const float *value, int head_dim,
                     int kv_type) {
    UNROLL for (int type = KV_F16; type <= KV_Q8; type++) /* one copy for each type */
        if (type == kv_type) store_kv_as(page, in_page, key, value, head_dim, type);
}

/* Loads LANES consecutive numbers of a half page as floats, without any q8 scale. */
INLINE vf load_items(const char *half, int index, const int type) {
    if (type == KV_Q8)
        return vf_from_ints(vi_load_i8((const int8_t *)half + index));
    return type == KV_F16 ? vf_load_f16((const uint16_t *)half + index)
                          : vf_load((const float *)half + index);
}

/* Loads dimension `d` of the keys of LANES positions from `in_page`. */
INLINE vf load_keys(const char *keys, int head_dim, int d, int in_page, const int type) {
    const vf items = load_items(keys, d * PAGE_TOKENS + in_page, type);
    return type == KV_Q8
               ? items * vf_load((const float *)(keys + scale_offset(head_dim, d, in_page)))
               : items;
}

/* Loads LANES dimensions, from `d`, of the value at position `in_page`. */
INLINE vf load_values(const char *values, int head_dim, int d, int in_page, const int type) {
    const vf items = load_items(values, in_page * head_dim + d, type);
    return type == KV_Q8 ? items * *(const float *)(values + scale_offset(head_dim, d, in_page))
                         : items;
}
