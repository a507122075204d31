/* Nothing here depends on the other tokens of a step, except where a token's rows lie. */
#include "experts.h"

#include <math.h>
#include <string.h>

void choose_experts(const op *o, int row) {
    const int experts = o->in[0].width, chosen = o->out.width / 2;
    const float *scores = row_address(o->in[0], row);
    float *weights = row_address(o->out, row), *indices = weights + chosen;
    for (int expert = 0; expert < experts; expert++) { /* an insertion sort of the best so far */
        int at = MIN(expert, chosen);
        for (; at && scores[expert] > weights[at - 1]; at--)
            if (at < chosen)
                weights[at] = weights[at - 1], indices[at] = indices[at - 1];
        if (at < chosen)
            weights[at] = scores[expert], indices[at] = (float)expert;
    }
    const float peak = weights[0], *compared = o->renormalise ? weights : scores;
    float total = 0;
    for (int i = 0; i < (o->renormalise ? chosen : experts); i++)
        total += expf(compared[i] - peak);
    for (int i = 0; i < chosen; i++)
        weights[i] =
            expf(weights[i] - peak) / total * (o->vector[0] ? o->vector[0][(int)indices[i]] : 1);
}

/* Returns the expert of one of a token's choices. */
static int chosen_expert(buffer choices, int token, int choice) {
    return (int)row_address(choices, token)[choices.width / 2 + choice];
}

bool sort_by_expert(pass *p) {
    const buffer choices = p->op->in[0];
    const int experts = p->op->experts, chosen = choices.width / 2, rows = p->rows * chosen;
    const size_t numbers = 3 * (size_t)rows + experts;
    int32_t *next_row = reserve_scratch(&p->runner->routing,
                                        numbers * sizeof(int32_t) + experts * sizeof(row_group));
    if (!next_row)
        return false;
    routing *r = &p->routing;
    *r = (routing){.rows = rows,
                   .row_of = next_row + experts,
                   .token_of = next_row + experts + rows,
                   .group_of = next_row + experts + 2 * rows,
                   .groups = (row_group *)(next_row + numbers)};

    memset(next_row, 0, experts * sizeof *next_row); /* at first, each expert's number of rows */
    for (int pair = 0; pair < rows; pair++)
        next_row[chosen_expert(choices, pair / chosen, pair % chosen)]++;
    for (int expert = 0, row = 0; expert < experts; expert++) {
        const row_group group = {expert, row, next_row[expert]};
        for (next_row[expert] = row; row < group.first_row + group.rows; row++)
            r->group_of[row] = r->group_count;
        if (group.rows)
            r->groups[r->group_count++] = group;
    }
    for (int pair = 0; pair < rows; pair++) {
        r->row_of[pair] = next_row[chosen_expert(choices, pair / chosen, pair % chosen)]++;
        r->token_of[r->row_of[pair]] = pair / chosen;
    }
    return true;
}

void combine_experts(const pass *p, const op *o, int row) {
    const int chosen = o->in[1].width / 2, width = o->out.width;
    float *restrict out = row_address(o->out, row);
    if (!o->accumulate)
        memset(out, 0, width * sizeof *out);
    for (int choice = 0; choice < chosen; choice++) {
        const float weight = row_address(o->in[1], row)[choice] * o->scale;
        const float *restrict in = row_address(o->in[0], p->routing.row_of[row * chosen + choice]);
        for (int i = 0; i < width; i++)
            out[i] += in[i] * weight;
    }
}
