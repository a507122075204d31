"""The native engine keeps sequences in shared KV pages, and calls C once for each step."""

import hashlib
import os
import time
from array import array
from collections.abc import Collection, Sequence

from laneway_abi.processes.plans import EngineInfo
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import Logits, Span
from laneway_engine.kernels.binding import (
    PAGE_TOKENS,
    CSpan,
    CStep,
    KernelFamily,
    OpKind,
    build_digest,
)
from laneway_engine.native.bound_graph import BoundGraph
from laneway_engine.native.kv import KVStore
from laneway_engine.native.passes import Passes
from laneway_engine.native.sequences import Sequences
from laneway_engine.native.threads import DecodeThreads, StepKind

_CACHED_SEQUENCES = 256  # beyond the lanes' own; the daemon searches them all for each request
_PAUSE_AFTER_NS = 10**9  # or a worker with a long input would look hung
_ATTENTION_SLOWDOWN = 3  # a float multiply-add costs about this many 8-bit ones


class NativeEngine:
    """This implements `Engine` on Laneway's own C kernels, with one call of C for each step.

    It runs a `BoundGraph` over packed weights, and keeps its sequences' pages and states in
    `Sequences`. `native.loading.load_engine` builds it.
    """

    def __init__(
        self,
        weights: PackedWeights,
        kv: KVStore,
        family: KernelFamily,
        *,
        threads: int,
        decode_threads: int,
        lanes: int,
        max_rows: int,
        context: int,
        decode_choices: Sequence[int] = (),
        thread_cpus: Sequence[Sequence[int]] = (),
    ) -> None:
        graph = weights.layout.graph
        self._threads, self._decode_threads = threads, decode_threads
        self._max_rows, self._cpus = max_rows, len(os.sched_getaffinity(0))
        self._decoding = DecodeThreads(decode_choices or [decode_threads])
        most = max(threads, decode_threads)
        self._passes = Passes(lambda: BoundGraph(weights, kv, family, most, max_rows, thread_cpus))
        self.sequences = sequences = Sequences(kv, self._replay)
        self.length, self.audit = sequences.length, sequences.audit
        self.fork, self.cut, self.drop = sequences.fork, sequences.cut, sequences.drop
        self.reserve, self.release_memory = sequences.reserve, sequences.release_memory

        used = graph.multiplied_matrices
        self.bytes_per_token = sum(weights.layout.matrix_bytes(m) * n for m, n in used.items())
        layer_products = sum(m.rows * m.columns * n for m, n in used.items() if m != graph.head)
        attentions = (op for op in graph.ops if op.kind == OpKind.ATTENTION)
        position_products = sum(2 * op.inputs[0].width for op in attentions)

        kernels = f"{build_digest()} {family.name} {kv.shape.kv_type}"
        identity = f"{weights.digest} {graph.digest()} {kernels}"
        self.info = EngineInfo(
            fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
            kernels=family.name,
            weights=weights.layout.weight_type,
            vocabulary=graph.vocabulary,
            context=context,
            page_tokens=PAGE_TOKENS,
            pages=kv.pages,
            lanes=lanes,
            max_sequences=lanes + _CACHED_SEQUENCES,
            kv_bytes=kv.size,
            attention_parity=layer_products / position_products / _ATTENTION_SLOWDOWN,
            can_cut=not kv.shape.cost,
            state=kv.shape.cost,
            whole_inputs=graph.whole_inputs,
        )

    @property
    def pages_used(self) -> int:
        """Return the number of KV pages that sequences hold, with the cost of their states."""
        return self.sequences.pages_used

    def focus(self, sequences: Collection[int]) -> None:
        """Only keep memory within its budget, since no sequence is in the way of another's step."""
        self.sequences.return_spare_memory()

    def step(
        self,
        spans: Sequence[Span],
        interrupt_address: int | None = None,
        spare_core_s: float = 0.0,
        resting: int = 0,
    ) -> "Logits | None":
        """Run one forward pass, and return the wanted logits, as `Engine.step` describes.

        If the pass is interrupted, cut every sequence back to where it was and return None. Raise
        ValueError for more than `max_rows` tokens, or a token outside the vocabulary.
        """
        tokens, wanted = array("I"), 0
        for span in spans:
            tokens.extend(span.tokens)
            wanted += span.logit_rows
        if len(tokens) > self._max_rows or max(tokens) >= self.info.vocabulary:  # C trusts these
            raise ValueError(f"a step of {len(tokens)} tokens is too long, or has an unknown token")

        c_spans = (CSpan * len(spans))(*self.sequences.begin_step(spans))
        kind, threads = None, self._threads
        if len(tokens) == len(spans):
            kind = StepKind.of(len(spans), max(span.position for span in c_spans))
            threads = self._decoding.next_count(kind)
        spare_ns = int(spare_core_s * 1e9) if threads >= self._cpus else 0
        step = CStep(
            c_spans, tokens.buffer_info()[0], len(spans), threads, interrupt_address, spare_ns
        )
        step.resting, inputs = resting, None
        if self.info.whole_inputs:
            inputs = tokens.tobytes(), *((len(span.tokens), span.marks) for span in spans)
            step.longest_ns = _PAUSE_AFTER_NS if interrupt_address else 0
        began = time.monotonic()
        rows = self._passes.run(step, inputs)
        if kind and rows is not None:
            self._decoding.record(kind, threads, time.monotonic() - began)
        self.sequences.end_step(finished=rows is not None)
        return None if rows is None else rows[:wanted]

    def _replay(self, spans: list[CSpan]) -> None:
        """Add the latest step's accepted tokens to their sequences' recurrent states."""
        step = CStep((CSpan * len(spans))(*spans), None, len(spans), self._decode_threads)
        self._passes.graphs[0].run(step, replay=True)
