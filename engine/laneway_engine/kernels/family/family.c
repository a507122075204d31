/* One kernel family. The build compiles this file once for each, with its own instruction set. */
#include "attention.h"
#include "matmul.h"
#include "quantise.h"
#include "rows.h"

const family FAMILY = {quantise, multiply, norm,  gate,        rotate,
                       store_kv, attend,   merge, exponentiate};
