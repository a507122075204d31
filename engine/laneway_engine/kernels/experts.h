/* A sparse layer sends each token to a few of its experts, and adds up their outputs.
 *
 * A row of choices has the chosen experts' weights, best first, and then their indices. */
#pragma once

#include "pass.h"

/* Turns a row of a router's scores into a row of choices. A tie goes to the lower index. */
void choose_experts(const op *, int row);

/* Sets the pass's routing from the current op's choices, so that each expert's rows are together.
 * Returns false if scratch memory runs out. */
bool sort_by_expert(pass *);

/* Adds up a token's expert outputs, in the order of its choices. */
void combine_experts(const pass *, const op *, int row);
