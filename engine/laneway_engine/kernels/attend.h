/* Attention is the one operation of a forward pass that reads the KV cache. */
#pragma once

#include "pass.h"

/* Runs the pass's current operation, which is attention, on the thread pool. The step's own keys
 * and values must already be stored. Returns false if scratch memory runs out. */
bool attend_rows(const pass *);
