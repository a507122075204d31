"""Random blocks of GGUF's quantised types, and their values as the gguf package reads them."""

import gguf
import numpy as np

from laneway_engine.kernels.types import QUANTISED_TYPES

# The byte offsets of a block's f16 scale and any f16 minimum, where they are not just (0,).
_F16_FIELDS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}
_F16_FIELDS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
# The minimum, over the scale, that centres the weights on zero.
_CENTRES = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def dequantise(blocks, type_name):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])


def with_scales(blocks, type_name, scales):
    """The same codes, with `scales`, one for each block or one for all, as their outer scales."""
    flat = blocks.reshape(-1, QUANTISED_TYPES[type_name].bytes).copy()
    scales = np.broadcast_to(scales, len(flat))
    if type_name == "MXFP4":
        flat[:, 0] = np.rint(np.log2(scales)) + 128
    factors = (1, _CENTRES.get(type_name))
    for offset, factor in zip(_F16_FIELDS.get(type_name, (0,)), factors, strict=False):
        flat[:, offset : offset + 2] = np.float16(scales * factor)[:, None].view(np.uint8)
    return flat.reshape(blocks.shape)


def random_blocks(rng, type_name, rows, columns, scale=1.0):
    """Valid stored rows with any codes, whose weights have a deviation of about `scale`."""
    size = QUANTISED_TYPES[type_name]
    count = columns // size.weights
    blocks = rng.integers(0, 256, (rows, count * size.bytes), np.uint8)
    spread = rng.uniform(0.5, 1.5, rows * count)
    deviation = dequantise(with_scales(blocks, type_name, spread), type_name).std()
    return with_scales(blocks, type_name, spread * scale / deviation)
