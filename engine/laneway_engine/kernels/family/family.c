/* The build compiles this file once for each kernel family, with that family's instruction set. */
#include "attention.h"
#include "delta_rule.h"
#include "matmul.h"
#include "quantise.h"
#include "rows.h"

const family FAMILY = {quantise, multiply, norm,  layer_norm,   activate,    rotate,
                       store_kv, attend,   merge, update_state, exponentiate};
