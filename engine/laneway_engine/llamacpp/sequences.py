"""A sequence's state is either in one of llama.cpp's slots, or parked as bytes outside it.

Only lanes keep their slots, and the prefix cache is parked. A cached sequence would slow every step
in a pool that the slots share, and would part neighbours where each has its own.
"""

import heapq
from collections.abc import Collection
from ctypes import Array, c_uint8
from typing import Any

import llama_cpp

from laneway_abi.llama import LlamaError


class SequenceSlots:
    """This keeps `GgufEngine`'s sequences, and moves their KV into and out of llama.cpp.

    llama.cpp has a fixed number of sequence ids, here called slots. A sequence without one is
    parked: its state is saved as bytes, and restored when it is next used.
    """

    def __init__(self, context: Any, slots: int, *, shared_pool: bool) -> None:
        self.lengths: dict[int, int] = {}
        self._context, self._shared_pool = context, shared_pool
        self._memory = llama_cpp.llama_get_memory(context)
        self._slots: dict[int, int] = {}  # least recently used first
        self._free = list(range(slots))  # a heap
        self._parked: dict[int, Array[c_uint8]] = {}

    def length(self, sequence: int) -> int:
        """Return the number of tokens in a sequence, which is 0 if it does not exist."""
        return self.lengths.get(sequence, 0)

    def slot(self, sequence: int) -> int:
        """Return a sequence's id in llama.cpp, after creating or restoring it if need be.

        If no id is free, the least recently used sequence is saved as bytes to free one.
        """
        slot = self._slots.pop(sequence) if sequence in self._slots else self._take_free_slot()
        self._slots[sequence] = slot
        self.lengths.setdefault(sequence, 0)
        state = self._parked.pop(sequence, None)
        if state and not llama_cpp.llama_state_seq_set_data(self._context, state, len(state), slot):
            raise LlamaError("restore a cached sequence")
        return slot

    def fork(self, source: int, target: int, length: int) -> None:
        """Create the sequence `target` as a copy of the first `length` tokens of `source`.

        Raise ValueError if `target` exists, or `source` is too short.
        """
        if target in self.lengths or length > self.length(source):
            raise ValueError(f"cannot fork {length} tokens of sequence {source} into {target}")
        if source in self._slots:  # so there is room for the whole copy, before it is cut
            self._park(source)
        self._parked[target], self.lengths[target] = self._parked[source], self.lengths[source]
        if length < self.lengths[source]:
            self.cut(target, length)

    def cut(self, sequence: int, length: int) -> None:
        """Shorten a sequence to `length` tokens, or raise ValueError if that is not possible."""
        if length > self.length(sequence) or not llama_cpp.llama_memory_seq_rm(
            self._memory, self.slot(sequence), length, -1
        ):
            raise ValueError(f"cannot cut sequence {sequence} to {length} tokens")
        self.lengths[sequence] = length

    def drop(self, sequence: int) -> None:
        """Delete a sequence, if it exists, from llama.cpp or from the saved states."""
        self.lengths.pop(sequence, None)
        self._parked.pop(sequence, None)
        if sequence in self._slots:
            self._free_slot(sequence)

    def focus(self, sequences: Collection[int]) -> None:
        """Move the state of every sequence but these out of llama.cpp, and keep it as bytes.

        Without a shared pool, llama.cpp batches only consecutive sequence ids. So one of these
        whose id lies beyond a gap is moved out too, and comes back in the gap.
        """
        closing = not self._shared_pool and len(sequences) > 1
        for sequence, slot in list(self._slots.items()):
            if sequence not in sequences or (closing and slot >= len(sequences)):
                self._park(sequence)

    def audit(self) -> None:
        """Raise AssertionError if llama.cpp's length for any sequence id differs from ours."""
        wanted = dict.fromkeys(self._free, 0) | {
            slot: self.lengths[sequence] for sequence, slot in self._slots.items()
        }
        for slot, length in wanted.items():
            if llama_cpp.llama_memory_seq_pos_max(self._memory, slot) + 1 != length:
                raise AssertionError(f"llama.cpp's slot {slot} does not hold {length} tokens")

    def _take_free_slot(self) -> int:
        """Take llama.cpp's lowest free sequence id, evicting the least recently used if need be."""
        if not self._free:
            self._park(next(iter(self._slots)))
        return heapq.heappop(self._free)

    def _park(self, sequence: int) -> None:
        """Save a sequence's state as bytes outside llama.cpp, and free its sequence id there."""
        if self.lengths[sequence]:
            slot = self._slots[sequence]
            state = (c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, slot))()
            if not llama_cpp.llama_state_seq_get_data(self._context, state, len(state), slot):
                raise LlamaError("save a sequence for the cache")
            self._parked[sequence] = state
        self._free_slot(sequence)

    def _free_slot(self, sequence: int) -> None:
        """Erase a sequence's KV in llama.cpp, and make its sequence id there available."""
        heapq.heappush(self._free, slot := self._slots.pop(sequence))
        llama_cpp.llama_memory_seq_rm(self._memory, slot, -1, -1)
