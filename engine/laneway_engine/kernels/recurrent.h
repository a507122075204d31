/* A recurrent layer carries a state of fixed size from each token of a sequence to the next.
 *
 * The state is updated token by token, in prefill too, so its bits do not depend on where a step
 * begins. An op that has no output only updates the state. */
#pragma once

#include "pass.h"

/* Runs the pass's current op, a causal convolution of each column. Its state is its last inputs. */
void convolve_rows(const pass *);

/* Turns a row's raw gates, in place, into each head's write strength and decay. */
void compute_delta_gates(const op *, int row);

/* Runs the pass's current op, the gated delta rule. Its state is a matrix for each value head. */
void run_delta_rule(const pass *);

/* Copies a row to the op's output, if its token is not settled. */
void keep_unsettled_row(const pass *, const op *, int row);
