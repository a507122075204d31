"""Vectors are written as JSON a few at a time, so that a large answer holds up no stream."""

import asyncio
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray

from laneway_abi.protocol.answers import Vectors

_FLOATS_AT_ONCE = 2**13  # about a millisecond's work

Vector = NDArray[np.float32]


async def json_list(answer: Vectors, describe: Callable[[int, Vector], object]) -> msgspec.Raw:
    """Return the JSON list of what `describe` makes of each vector and its index."""
    items, rows = [], np.frombuffer(answer.values, "<f4").reshape(-1, answer.width)
    for index, row in enumerate(rows):
        items.append(msgspec.json.encode(describe(index, row)))
        if (index + 1) * answer.width % _FLOATS_AT_ONCE < answer.width:
            await asyncio.sleep(0)
    return msgspec.Raw(b"[" + b",".join(items) + b"]")
