/* Rounded floats and a GGUF's blocks both reach the packed layout as row chunks. */
#pragma once

#include "kernels.h"

/* A row chunk is one row's part of a chunk, with a byte for each code. Its scales, minimums and
 * factors are the very bits that the chunk stores. */
typedef struct {
    uint8_t codes[CHUNK];
    uint16_t scales[MAX_CHUNK_GROUPS], minimums[MAX_CHUNK_GROUPS];
    uint16_t factors[2];
} row_chunk;

/* Returns the offset in a packed matrix of the chunk that holds `row` from `column` on. */
static inline size_t chunk_offset(int type, int columns, int row, int column) {
    return row / PANEL * panel_bytes(FORMATS[type], columns) + panel_bytes(FORMATS[type], column);
}

/* Writes a row chunk of a quantised type into a packed matrix, from `column` on. */
void store_row_chunk(char *panels, int type, int columns, int row, int column, const row_chunk *);

/* Rounds again those blocks of four rows' Q8_0 chunks that exceed WEIGHT_NORM_LIMIT. */
void bound_q8_norms(row_chunk rows[4], int blocks);
