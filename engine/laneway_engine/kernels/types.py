"""These are the types in which weights are stored and packed, by GGUF's names for them."""

from typing import NamedTuple

FLOAT_TYPES = ("F32", "F16", "BF16")


class BlockSize(NamedTuple):
    """A quantised type stores this many consecutive weights of a row in this many bytes."""

    weights: int
    bytes: int


QUANTISED_TYPES = {
    "Q8_0": BlockSize(32, 34),
    "Q4_0": BlockSize(32, 18),
    "Q4_1": BlockSize(32, 20),
    "Q5_0": BlockSize(32, 22),
    "Q5_1": BlockSize(32, 24),
    "Q2_K": BlockSize(256, 84),
    "Q3_K": BlockSize(256, 110),
    "Q4_K": BlockSize(256, 144),
    "Q5_K": BlockSize(256, 176),
    "Q6_K": BlockSize(256, 210),
    "IQ4_NL": BlockSize(32, 18),
    "IQ4_XS": BlockSize(256, 136),
    "MXFP4": BlockSize(32, 17),
}


WEIGHT_CODES = {name: code for code, name in enumerate([*FLOAT_TYPES, *QUANTISED_TYPES])}  # as in C
