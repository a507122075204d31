"""The llama.cpp engine puts all the spans of a step into one of llama.cpp's batches."""

from collections.abc import Sequence
from ctypes import POINTER, c_int8, c_int32, c_void_p, cast
from typing import Any

import llama_cpp
import numpy as np

from laneway_abi.llama import LlamaError
from laneway_abi.processes.plans import EngineInfo
from laneway_abi.shared_memory import atomics
from laneway_engine.contract import Logits, Span
from laneway_engine.llamacpp.sequences import SequenceSlots

_ABORTED = 2  # from llama_decode
_IS_SET = cast(atomics.is_set, llama_cpp.ggml_abort_callback)


class GgufEngine:
    """This implements `Engine` for a GGUF, with one call of `llama_decode` for each step.

    `gguf.loading.load_engine` builds it. It leaves the keeping of sequences to `SequenceSlots`.
    """

    def __init__(self, context: Any, info: EngineInfo, *, shared_pool: bool) -> None:
        self.info = info
        self._context = context
        slots, rows = llama_cpp.llama_n_seq_max(context), llama_cpp.llama_n_batch(context)
        sequences = self._sequences = SequenceSlots(context, slots, shared_pool=shared_pool)
        self.length, self.audit, self.focus = sequences.length, sequences.audit, sequences.focus
        self.fork, self.cut, self.drop = sequences.fork, sequences.cut, sequences.drop

        # A row names its sequence by a pointer to a list of slots, which here has one entry.
        self._slot_numbers, self._ones = np.arange(slots, dtype=np.int32), np.ones(rows, np.int32)
        self._slot_lists = [self._slot_numbers[slot:].ctypes.data for slot in range(slots)]
        self._tokens, self._positions = (c_int32 * rows)(), (c_int32 * rows)()
        self._owners, self._wanted = (c_void_p * rows)(), (c_int8 * rows)()
        self._batch = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=self._ones.ctypes.data_as(POINTER(c_int32)),
            seq_id=cast(self._owners, POINTER(POINTER(c_int32))),
            logits=self._wanted,
        )

    @property
    def pages_used(self) -> int:
        """Return how many KV pages the sequences would fill, as llama.cpp itself has no pages."""
        return sum(-(-n // self.info.page_tokens) for n in self._sequences.lengths.values())

    def reserve(self, sequence: int, length: int) -> None:
        """Raise LlamaError, since this engine's KV is not reproducible and so never on disk."""
        raise LlamaError("read a sequence from the disk cache")

    def release_memory(self) -> None:
        """Do nothing, since a cached sequence's bytes are freed as it is dropped."""

    def step(
        self,
        spans: Sequence[Span],
        interrupt_address: int | None = None,
        spare_core_s: float = 0.0,
        resting: int = 0,
    ) -> "Logits | None":
        """Run one forward pass as `Engine.step` describes, and return None if interrupted.

        A recurrent model is never interrupted, and `spare_core_s` is ignored. Raise LlamaError if
        llama.cpp fails.
        """
        slots = {span.sequence: self._sequences.slot(span.sequence) for span in spans}
        first_rows: dict[int, int] = {}
        end = rows = 0
        for sequence, tokens, logit_rows, _ in sorted(spans, key=lambda span: slots[span.sequence]):
            first_rows[sequence], rows = rows, rows + logit_rows
            count, position = len(tokens), self.length(sequence)
            start, end = end, end + count
            self._tokens[start:end] = tokens
            self._positions[start:end] = range(position, position + count)
            self._owners[start:end] = [self._slot_lists[slots[sequence]]] * count
            self._wanted[start:end] = [0] * (count - logit_rows) + [1] * logit_rows
        self._batch.n_tokens = end
        # Giving up means cutting off what was half done.
        watched = interrupt_address if self.info.can_undo and not resting else None
        llama_cpp.llama_set_abort_callback(self._context, _IS_SET, watched)
        outcome = llama_cpp.llama_decode(self._context, self._batch)
        if outcome == _ABORTED:
            for span in spans:
                self.cut(span.sequence, self.length(span.sequence))
            return None
        if outcome:
            raise LlamaError(f"run a step of {end} tokens (status {outcome})")
        for span in spans:
            self._sequences.lengths[span.sequence] += len(span.tokens)
        shape = rows, self.info.vocabulary
        if not rows:
            llama_cpp.llama_synchronize(self._context)  # or a GPU's step would seem to take no time
            return np.empty(shape, np.float32)
        logits: Logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        order = [first_rows[span.sequence] + i for span in spans for i in range(span.logit_rows)]
        return logits if order == sorted(order) else logits[order]
