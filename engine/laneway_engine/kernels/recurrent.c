/* A step reads each span's `state_before`, and writes only its `state_after`. So a dropped step
 * leaves the sequence as it was. */
#include "recurrent.h"

#include <math.h>
#include <string.h>

/* Returns a convolution's input at `index` in a span, where a negative index is in the state.
 * Returns NULL for a position before the sequence's first. */
static const float *convolution_input(const pass *p, const span *s, int index) {
    const op *o = p->op;
    if (index >= 0)
        return row_address(o->in[0], p->first_rows[s - p->spans] + index);
    if (s->position + index < 0)
        return NULL;
    return s->state_before + o->state_offset + (size_t)(o->taps - 1 + index) * o->in[0].width;
}

/* Computes one row of a convolution. The weights are [tap][column], the oldest tap first. */
static void convolve_row(const pass *p, int row) {
    const op *o = p->op;
    const row_place at = p->places[row];
    const int width = o->out.width;
    float *restrict out = memset(row_address(o->out, row), 0, width * sizeof(float));
    for (int tap = 0; tap < o->taps; tap++) {
        const float *restrict in = convolution_input(p, at.span, at.index - (o->taps - 1) + tap);
        const float *restrict weights = o->vector[0] + (size_t)tap * width;
        for (int i = 0; in && i < width; i++)
            out[i] += in[i] * weights[i];
    }
}

/* Writes the inputs of a span's last settled tokens to its state, the oldest first. */
static void save_last_inputs(const pass *p, const span *s) {
    const op *o = p->op;
    const size_t width = o->in[0].width;
    for (int tap = 0; tap < o->taps - 1; tap++) {
        const float *in = convolution_input(p, s, s->settled - (o->taps - 1) + tap);
        if (in)
            memmove(s->state_after + o->state_offset + tap * width, in, width * sizeof *in);
    }
}

/* Computes one row, and saves its span's state if it is the span's first. */
static void convolve_task(const void *context, int row) {
    const pass *p = context;
    if (p->op->out.data)
        convolve_row(p, row);
    if (!p->places[row].index)
        save_last_inputs(p, p->places[row].span);
}

void convolve_rows(const pass *p) { run_on_threads(p, p->rows, convolve_task, p); }

void compute_delta_gates(const op *o, int row) {
    const int heads = o->out.width / 2;
    float *strength = row_address(o->out, row), *decay = strength + heads;
    for (int head = 0; head < heads; head++) {
        const float x = decay[head] + o->vector[1][head];
        const float rate = expf(o->vector[0][head]) * (x > 20 ? x : log1pf(expf(x)));
        decay[head] = rate > 40 ? 0 : expf(-rate); /* so that no later product is subnormal */
        strength[head] = 1 / (1 + expf(-strength[head]));
    }
}

/* Takes one block of one head's state through all of a span's tokens, so it stays in the cache. */
static void delta_rule_task(const void *context, int task) {
    const pass *p = context;
    const op *o = p->op;
    const buffer queries = o->in[0], keys = o->in[1], values = o->in[2], gates = o->in[3];
    const int head_blocks = values.width / STATE_COLUMNS, blocks = values.pieces * head_blocks;
    const int block = task % blocks, head = block / head_blocks;
    const int column = block % head_blocks * STATE_COLUMNS, floats = keys.width * STATE_COLUMNS;
    const int key_head = o->tiled ? head % keys.pieces : head / (values.pieces / keys.pieces);
    const span *s = &p->spans[task / blocks];
    const size_t offset = o->state_offset + (size_t)block * floats;

    _Alignas(64) float unsettled[MAX_STATE_ROWS * STATE_COLUMNS];
    const float *state =
        s->position ? s->state_before + offset : memset(unsettled, 0, floats * sizeof(float));
    for (int i = 0; i < (o->out.data ? s->count : s->settled); i++) {
        const int row = p->first_rows[task / blocks] + i;
        float ignored[STATE_COLUMNS], *next = i < s->settled ? s->state_after + offset : unsettled;
        const delta_token token = {.query = piece_address(queries, row, key_head),
                                   .key = piece_address(keys, row, key_head),
                                   .value = piece_address(values, row, head) + column,
                                   .out = o->out.data ? piece_address(o->out, row, head) + column
                                                      : ignored,
                                   .strength = row_address(gates, row)[head],
                                   .decay = row_address(gates, row)[values.pieces + head]};
        p->runner->family->update_state(next, state, &token, keys.width);
        state = next;
    }
}

void run_delta_rule(const pass *p) {
    const buffer values = p->op->in[2];
    const int blocks = values.pieces * values.width / STATE_COLUMNS;
    run_on_threads(p, p->step->span_count * blocks, delta_rule_task, p);
}

void keep_unsettled_row(const pass *p, const op *o, int row) {
    const row_place at = p->places[row];
    if (at.index >= at.span->settled)
        memcpy(row_address(o->out, at.span->first_kept + at.index - at.span->settled),
               row_address(o->in[0], row), o->out.width * sizeof(float));
}
