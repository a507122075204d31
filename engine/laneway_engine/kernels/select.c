/* Rows are pooled in place, in the order of their positions. */
#include "select.h"

#include <string.h>

/* Puts the mean or the maximum of the rows from `first` up to `end` in row `first`. */
static void pool_rows(buffer b, int first, int end, int pooling) {
    float *restrict pooled = row_address(b, first);
    for (int row = first + 1; row < end; row++) {
        const float *restrict next = row_address(b, row);
        for (int i = 0; i < b.width; i++)
            pooled[i] = pooling == POOL_MEAN ? pooled[i] + next[i] : MAX(pooled[i], next[i]);
    }
    for (int i = 0; pooling == POOL_MEAN && i < b.width; i++)
        pooled[i] /= (float)(end - first);
}

void select_rows(const step *s, const op *o) {
    const buffer b = o->out;
    int kept = 0, end = 0;
    for (const span *at = s->spans; at < s->spans + s->span_count; at++) {
        const int start = end;
        end += at->count;
        const int first = o->pooling == POOL_LAST ? end - at->wanted : start + at->first_pooled;
        if (o->pooling == POOL_MEAN || o->pooling == POOL_MAX)
            pool_rows(b, first, end, o->pooling);
        for (int row = first; row < first + at->wanted; row++, kept++)
            if (kept != row)
                memcpy(row_address(b, kept), row_address(b, row), b.width * sizeof(float));
    }
}
