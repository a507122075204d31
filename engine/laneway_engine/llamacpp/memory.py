"""llama.cpp's KV pool is sized from a measurement of what the model's sequences take.

A model's metadata cannot say that. Layers may differ in their heads, share their KV or have none,
and a recurrent layer has a state instead, whose size does not depend on the tokens.
"""

from ctypes import c_int32
from typing import Any, NamedTuple

import llama_cpp

from laneway_abi.llama import LlamaError
from laneway_abi.processes.packer import GGUF_CONTEXT
from laneway_abi.processes.plans import Load

PAGE_TOKENS = 32  # llama.cpp has no pages, but the daemon counts in them
_CACHED_SEQUENCES = 256
_CACHED_STATES = 4  # a recurrent state is large however short its sequence
_ENOUGH_LANES = 8  # on a CPU, llama.cpp gains little from a larger batch
_MOST_DEFAULT_BYTES = 2**32  # that lanes and their cache may take to be apart, unless asked
_CELL_PADDING = 256  # llama.cpp rounds each part of its pool up to a multiple of this
_SMALLEST_DEFAULT_TOKENS = 512


class SequenceSize(NamedTuple):
    """This is the memory that a sequence takes in llama.cpp: a fixed part, and a part per token.

    `measure_sequence` measures it, and `plan_pool` sizes the KV pool by it.
    """

    state_bytes: int
    token_bytes: int


class PoolPlan(NamedTuple):
    """This is the result of `plan_pool`: the size of llama.cpp's KV pool, and its lane count.

    It also says whether the lanes share the pool, or each has an equal part.
    """

    tokens: int  # that all sequences may hold together
    cells: int  # the tokens that llama.cpp allocates room for
    lanes: int
    shared: bool  # or each lane has an equal part
    max_sequences: int
    size_bytes: int  # of llama.cpp's pool, and of the prefix cache outside it when that is full


def measure_sequence(trial_context: Any) -> SequenceSize:
    """Return a sequence's fixed and per-token bytes, by running two tokens in an empty context."""
    sizes, token = [], (c_int32 * 1)()
    for _ in range(2):
        if status := llama_cpp.llama_decode(trial_context, llama_cpp.llama_batch_get_one(token, 1)):
            raise LlamaError(f"run a first step (status {status})")
        sizes.append(llama_cpp.llama_state_seq_get_size(trial_context, 0))
    token_bytes = sizes[1] - sizes[0]
    return SequenceSize(sizes[0] - token_bytes, token_bytes)


def plan_pool(load: Load, context: int, size: SequenceSize, *, recurrent: bool) -> PoolPlan:
    """Choose the number of lanes, the size of llama.cpp's KV pool, and whether they share it.

    Unless --kv-tokens sets the size, it follows the memory budget, in which all KV counts twice
    since the prefix cache may hold as much outside llama.cpp. Lanes are faster with a part of the
    pool each, but then each needs room for a whole context.
    """
    cached = _CACHED_STATES if recurrent else _CACHED_SEQUENCES
    state_bytes = size.state_bytes if recurrent else 0  # otherwise it is only a header
    affordable_states = load.kv_budget_bytes // 2 // max(1, state_bytes)  # half is left for KV
    lanes = max(1, min(load.lanes, (affordable_states - cached) // 2)) if recurrent else load.lanes
    enough_lanes, token_bytes = min(lanes, _ENOUGH_LANES), max(1, 2 * size.token_bytes)

    if not (tokens := PAGE_TOKENS * (load.pool_pages or 0) or load.model.kv_tokens):
        left_bytes = load.kv_budget_bytes - (2 * lanes + cached) * state_bytes
        affordable = max(_SMALLEST_DEFAULT_TOKENS, left_bytes // token_bytes)
        tokens = enough_lanes * context
        if tokens > min(affordable, _MOST_DEFAULT_BYTES // token_bytes):
            unpadded = affordable - affordable % _CELL_PADDING
            tokens = min(tokens, max(context, GGUF_CONTEXT), unpadded)
    tokens = _round_up(tokens, PAGE_TOKENS)  # a restarted worker is asked for exactly this many

    shared = tokens // context < enough_lanes
    if shared:
        cells = _round_up(tokens, _CELL_PADDING)
    else:
        lanes = min(lanes, tokens // context)
        cells = lanes * _round_up(context, _CELL_PADDING)
    size_bytes = (cells + tokens) * size.token_bytes + (2 * lanes + cached) * state_bytes
    return PoolPlan(tokens, cells, lanes, shared, lanes + cached, size_bytes)


def _round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return count + -count % multiple
