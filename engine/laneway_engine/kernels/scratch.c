/* Scratch memory grows in multiples of 4 KB, and never shrinks. */
#include "scratch.h"

#include <stdlib.h>

#include "kernels.h"

void *reserve_scratch(scratch *s, size_t bytes) {
    if (bytes > s->bytes) {
        free(s->data);
        bytes = CEIL_DIV(bytes, 4096) * 4096;
        s->data = aligned_alloc(64, bytes);
        s->bytes = s->data ? bytes : 0;
    }
    return s->data;
}
