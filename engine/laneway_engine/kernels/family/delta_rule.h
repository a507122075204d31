/* This kernel applies the gated delta rule, to one token and one block of a head's state. */
#pragma once

#include "vector.h"

enum { STATE_VECTORS = STATE_COLUMNS / LANES };

/* Decays the state, moves what it recalls for the token's key towards the token's value, and reads
 * the result with the query. A block is [key_dim][STATE_COLUMNS], and `to` may be `from`. */
static void update_state(float *to, const float *from, const delta_token *t, int key_dim) {
    const float *key = t->key, *query = t->query;
    const vf decay = vf_splat(t->decay);
    vf even[STATE_VECTORS] = {0}, odd[STATE_VECTORS] = {0}, change[STATE_VECTORS];
    for (int i = 0; i < key_dim; i += 2) /* two sums, so that neither waits for the last addition */
        UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
            const float *at = from + i * STATE_COLUMNS + v * LANES;
            even[v] = vf_fma(vf_load(at), vf_splat(key[i]), even[v]);
            odd[v] = vf_fma(vf_load(at + STATE_COLUMNS), vf_splat(key[i + 1]), odd[v]);
        }
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) change[v] =
        (vf_load(t->value + v * LANES) - (even[v] + odd[v]) * decay) * t->strength;

    vf out[STATE_VECTORS] = {0};
    for (int i = 0; i < key_dim; i++) {
        const vf k = vf_splat(key[i]), q = vf_splat(query[i]);
        UNROLL for (int v = 0; v < STATE_VECTORS; v++) {
            const int at = i * STATE_COLUMNS + v * LANES;
            const vf updated = vf_fma(k, change[v], vf_load(from + at) * decay);
            vf_store(to + at, updated);
            out[v] = vf_fma(updated, q, out[v]);
        }
    }
    UNROLL for (int v = 0; v < STATE_VECTORS; v++) vf_store(t->out + v * LANES, out[v]);
}
