/* Scratch memory is kept between steps, and grows to the size that the largest step needs. */
#pragma once

#include <stddef.h>

typedef struct {
    void *data;
    size_t bytes;
} scratch;

/* Returns at least `bytes` of aligned memory, or NULL if there is none. Growing loses the contents.
 */
void *reserve_scratch(scratch *, size_t bytes);
