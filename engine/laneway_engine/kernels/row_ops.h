/* Most operations work on each row by itself. */
#pragma once

#include "pass.h"

/* Applies an operation whose kind is before OP_MATMUL to one row. */
void run_row_op(const pass *, const op *, int row);
