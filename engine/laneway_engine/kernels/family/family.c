/* The build compiles this file once for each kernel family, with that family's instruction set. */
#include "attention.h"
#include "matmul.h"
#include "quantise.h"
#include "rows.h"

const family FAMILY = {quantise, multiply, norm,  gate,        rotate,
                       store_kv, attend,   merge, exponentiate};
