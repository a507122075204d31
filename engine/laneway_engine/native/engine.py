"""The native engine keeps sequences in shared KV pages, and calls C once for each step."""

import hashlib
import os
from array import array
from collections.abc import Collection, Sequence

from laneway_abi.processes.plans import EngineInfo
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import Logits, Span
from laneway_engine.kernels.binding import PAGE_TOKENS, CSpan, CStep, KernelFamily, build_digest
from laneway_engine.native.bound_graph import BoundGraph
from laneway_engine.native.kv import KVStore
from laneway_engine.native.pages import PagePool

_CACHED_SEQUENCES = 256  # beyond the lanes' own; the daemon searches them all for each request
_ATTENTION_SLOWDOWN = 3  # a float multiply-add costs about this many 8-bit ones


class NativeEngine:
    """This implements `Engine` on Laneway's own C kernels, with one call of C for each step.

    It runs a `BoundGraph` over packed weights, and gives sequences their KV pages from a
    `PagePool`. `native.loading.load_engine` builds it.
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
    ) -> None:
        graph = weights.layout.graph
        self._threads, self._decode_threads = threads, decode_threads
        self._max_rows, self._cpus = max_rows, len(os.sched_getaffinity(0))
        self._bound_graph = BoundGraph(weights, kv, family, max(threads, decode_threads), max_rows)
        self._pool = PagePool(kv.pages, PAGE_TOKENS, kv.copy_page)
        self.length, self.audit = self._pool.length, self._pool.audit
        self.fork, self.cut, self.drop = self._pool.fork, self._pool.cut, self._pool.drop

        multiplied = graph.multiplied_matrices
        self.bytes_per_token = sum(map(weights.layout.matrix_bytes, multiplied))
        layer_products = sum(matrix.rows * matrix.columns for matrix in multiplied[:-1])
        position_products = sum(2 * heads.queries * heads.dim for heads in graph.attention_layers)

        identity = f"{weights.digest} {graph.digest()} {build_digest()} {family.name} {kv.type}"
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
        )

    @property
    def pages_used(self) -> int:
        """Return the number of KV pages that sequences hold."""
        return self._pool.used

    def focus(self, sequences: Collection[int]) -> None:
        """Do nothing: a step reads only its own sequences' pages, so no other is in the way."""

    def step(
        self, spans: Sequence[Span], interrupt_address: int | None = None, spare_core_s: float = 0.0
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

        c_spans = (CSpan * len(spans))()
        for index, span in enumerate(spans):
            count = len(span.tokens)
            table = self._pool.extend(span.sequence, count)
            c_spans[index] = CSpan(
                table.pages.buffer_info()[0], table.length - count, count, span.logit_rows
            )
        threads = self._decode_threads if len(tokens) == len(spans) else self._threads
        spare_ns = int(spare_core_s * 1e9) if threads >= self._cpus else 0
        step = CStep(
            c_spans, tokens.buffer_info()[0], len(spans), threads, interrupt_address, spare_ns
        )
        if self._bound_graph.run(step):
            return self._bound_graph.logits[:wanted]
        for span, c_span in zip(spans, c_spans, strict=True):
            self._pool.cut(span.sequence, c_span.position)
        return None
