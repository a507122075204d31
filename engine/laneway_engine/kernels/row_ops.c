/* Each of these functions applies one kind of operation to one row. */
#include "row_ops.h"

#include <math.h>
#include <string.h>

#include "experts.h"
#include "recurrent.h"

/* Returns which row of an embedding table the row of the step takes. */
static int look_up(const pass *p, const op *o, int row) {
    const span *s = p->places[row].span;
    const int position = s->position + p->places[row].index;
    if (o->lookup == LOOKUP_POSITION)
        return o->first_row + position;
    if (o->lookup == LOOKUP_TEXT)
        return s->second_text && position >= s->second_text;
    return o->lookup == LOOKUP_TOKEN ? p->step->tokens[row] : 0;
}

static void embed(const pass *p, const op *o, int row) {
    float *out = row_address(o->out, row);
    unpack_row(&o->weights, look_up(p, o, row), out);
    for (int i = 0; i < o->out.width; i++)
        out[i] *= o->scale;
}

/* Writes the rope angles of the row's position: the cosines, and then the sines. */
static void fill_angles(const pass *p, const op *o, int row) {
    const int half = o->out.width / 2,
              position = p->places[row].span->position + p->places[row].index;
    float *cos_sin = row_address(o->out, row);
    for (int i = 0; i < half; i++) {
        const double angle =
            (float)position * o->vector[0][i]; /* in float, as models are trained */
        cos_sin[i] = (float)cos(angle) * o->scale;
        cos_sin[half + i] = (float)sin(angle) * o->scale;
    }
}

/* Multiplies the row by the op's scale, any learned factor, and the sigmoid of any second input. */
static void scale_row(const op *o, int row) {
    float factor = o->scale * (o->vector[0] ? *o->vector[0] : 1);
    if (o->in[1].data)
        factor /= 1 + expf(-*row_address(o->in[1], row));
    float *out = row_address(o->out, row);
    const float *in = row_address(o->in[0], row);
    for (int i = 0; i < o->out.width; i++)
        out[i] = o->accumulate ? out[i] + in[i] * factor : in[i] * factor;
}

/* Copies the row's keys and values into its sequence's page of the KV cache. */
static void store_kv(const pass *p, const op *o, int row) {
    const span *s = p->places[row].span;
    const int position = s->position + p->places[row].index;
    for (int head = 0; head < o->kv_heads; head++)
        p->runner->family->store_kv(
            page_address(o, head, s->pages[o->page_table][position / PAGE_TOKENS]),
            position % PAGE_TOKENS, piece_address(o->in[0], row, head),
            piece_address(o->in[1], row, head), o->in[0].width, o->kv_type);
}

/* Applies a norm, rope or activation to one piece of a row. */
static void run_on_piece(const family *f, const op *o, int row, int piece) {
    float *out = piece_address(o->out, row, piece);
    if (o->kind == OP_ROPE)
        f->rotate(out, row_address(o->in[0], row), o->in[0].width);
    else if (o->kind == OP_NORM)
        f->norm(out, piece_address(o->in[0], row, piece), o->vector[0], o->out.width, o->epsilon,
                o->scale, o->accumulate);
    else
        f->activate(out, piece_address(o->in[0], row, piece),
                    o->in[1].data ? piece_address(o->in[1], row, piece) : NULL, o->out.width,
                    o->activation, o->scale, o->limit);
}

void run_row_op(const pass *p, const op *o, int row) {
    switch (o->kind) {
    case OP_EMBED:
        embed(p, o, row);
        break;
    case OP_ANGLES:
        fill_angles(p, o, row);
        break;
    case OP_NORM:
    case OP_ROPE:
    case OP_ACTIVATE:
        for (int piece = 0; piece < o->out.pieces; piece++)
            run_on_piece(p->runner->family, o, row, piece);
        break;
    case OP_LAYER_NORM:
        p->runner->family->layer_norm(row_address(o->out, row), row_address(o->in[0], row),
                                      o->vector[0], o->vector[1], o->out.width, o->epsilon);
        break;
    case OP_SCALE:
        scale_row(o, row);
        break;
    case OP_STORE_KV:
        store_kv(p, o, row);
        break;
    case OP_CHOOSE:
        choose_experts(o, row);
        break;
    case OP_GATHER:
        memcpy(row_address(o->out, row), row_address(o->in[0], p->routing.token_of[row]),
               o->out.width * sizeof(float));
        break;
    case OP_COMBINE:
        combine_experts(p, o, row);
        break;
    case OP_DELTA_GATES:
        compute_delta_gates(o, row);
        break;
    case OP_KEEP:
        keep_unsettled_row(p, o, row);
        break;
    }
}
