/* Writes and reads keys and values, in each of the KV cache's types. kernels.h has the layout. */
#pragma once

#include "vector.h"

/* Where the scale of dimension `d` at position `slot` lies in a q8 half page, in bytes. */
INLINE size_t scale_at(int head_dim, int d, int slot) {
    return PAGE_TOKENS * head_dim + (d / BLOCK * PAGE_TOKENS + slot) * sizeof(float);
}

INLINE void round_to_q8(int8_t *out, float *scale, const float *in, int count) {
    vf peaks = {0};
    for (int i = 0; i < count; i += LANES)
        peaks = vf_max(peaks, vf_abs(vf_load(in + i)));
    *scale = vf_peak(peaks) * (1.0f / 127);
    const float inverse = *scale > 1e-18f ? 1 / *scale : 0;
    for (int i = 0; i < count; i += LANES) {
        const vi levels = vf_round(vf_load(in + i) * inverse);
        UNROLL for (int lane = 0; lane < LANES; lane++) out[i + lane] = (int8_t)levels[lane];
    }
}

/* Values stay finite: a query's masked positions take part with a weight of 0. */
INLINE vf clamp_to_f16(vf v) { return vf_min(vf_max(v, vf_splat(-65504)), vf_splat(65504)); }

/* Writes one position's items end to end at `out`, and any scales into their `half` of the page. */
INLINE void narrow(void *out, char *half, int slot, const float *in, int head_dim, const int type) {
    if (type == KV_F32)
        memcpy(out, in, head_dim * sizeof *in);
    for (int d = 0; type == KV_F16 && d < head_dim; d += LANES)
        vf_store_f16((uint16_t *)out + d, clamp_to_f16(vf_load(in + d)));
    for (int d = 0; type == KV_Q8 && d < head_dim; d += BLOCK)
        round_to_q8((int8_t *)out + d, (float *)(half + scale_at(head_dim, d, slot)), in + d,
                    MIN(head_dim - d, BLOCK));
}

INLINE void store_kv_as(char *keys, int slot, const float *key, const float *value, int head_dim,
                        const int type) {
    const size_t size = item_bytes(type);
    char *values = keys + half_page_bytes(type, head_dim);
    _Alignas(64) char items[MAX_HEAD_DIM * sizeof(float)];
    narrow(values + slot * head_dim * size, values, slot, value, head_dim, type);
    narrow(items, keys, slot, key, head_dim, type);
    for (int d = 0; d < head_dim; d++)
        memcpy(keys + (d * PAGE_TOKENS + slot) * size, items + d * size, size);
}

static void store_kv(char *page, int slot, const float *key, const float *value, int head_dim,
                     int kv_type) {
    UNROLL for (int type = KV_F16; type <= KV_Q8; type++) /* one copy for each type */
        if (type == kv_type) store_kv_as(page, slot, key, value, head_dim, type);
}

INLINE vf load_items(const char *half, int index, const int type) {
    if (type == KV_Q8)
        return vf_from(vi_load_i8((const int8_t *)half + index));
    return type == KV_F16 ? vf_load_f16((const uint16_t *)half + index)
                          : vf_load((const float *)half + index);
}

/* Dimension `d` of the keys from position `slot`: a lane is a position. */
INLINE vf load_keys(const char *keys, int head_dim, int d, int slot, const int type) {
    const vf items = load_items(keys, d * PAGE_TOKENS + slot, type);
    return type == KV_Q8 ? items * vf_load((const float *)(keys + scale_at(head_dim, d, slot)))
                         : items;
}

/* The value at position `slot`, from dimension `d`: a lane is a dimension. */
INLINE vf load_values(const char *values, int head_dim, int d, int slot, const int type) {
    const vf items = load_items(values, slot * head_dim + d, type);
    return type == KV_Q8 ? items * *(const float *)(values + scale_at(head_dim, d, slot)) : items;
}
