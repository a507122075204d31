"""A worker builds its native engine here, from the daemon's `Load` message."""

import logging

from laneway_abi.processes.plans import Load
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import LoadError, check_context
from laneway_engine.kernels.binding import KV_CODES, PAGE_TOKENS, KernelFamily
from laneway_engine.models.graph import Graph
from laneway_engine.native.engine import NativeEngine
from laneway_engine.native.kv import KVStore, kv_bytes_per_token

log = logging.getLogger(__name__)

_SMALLEST_DEFAULT_PAGES = 16


def load_engine(
    weights: PackedWeights, load: Load, family: KernelFamily
) -> tuple[NativeEngine, str]:
    """Build the native engine and its KV pool, and return it with a description for the log."""
    if load.model.kv not in KV_CODES:
        raise LoadError(
            f"--kv {load.model.kv} is for GGUF models; this one takes {', '.join(KV_CODES)}"
        )
    weights.advise()
    graph = weights.layout.graph
    check_context(load.model.context, graph.context)
    context = load.model.context or graph.context
    kv = _reserve_kv(graph, load, context)
    engine = NativeEngine(
        weights,
        kv,
        family,
        threads=load.threads,
        decode_threads=load.decode_threads,
        lanes=load.lanes,
        max_rows=load.max_rows,
        context=context,
    )
    return engine, (
        f"{len(graph.attention_layers)} layers, {weights.layout.weight_type} weights, "
        f"{engine.bytes_per_token / 1e6:.1f} MB read per token, {family.name} kernels, "
        f"{load.threads} threads ({load.decode_threads} for decode), "
        f"{kv.type} KV pool of {kv.pages * PAGE_TOKENS:,} tokens"
    )


def _reserve_kv(graph: Graph, load: Load, context: int) -> KVStore:
    """Map the memory of the KV pool and return it, or raise LoadError if it does not fit.

    A size set by --kv-tokens is never reduced. The default is a whole context for every lane, cut
    to the memory budget and then halved until it can be mapped, but not cut below
    `_SMALLEST_DEFAULT_PAGES`.
    """
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(graph, load.model.kv)
    if load.model.kv_tokens is not None:
        wanted = least = pages = -(-load.model.kv_tokens // PAGE_TOKENS)
    else:
        wanted = load.lanes * -(-context // PAGE_TOKENS)
        least = min(wanted, _SMALLEST_DEFAULT_PAGES)
        pages = max(least, min(wanted, load.kv_budget_bytes // page_bytes))
    while True:
        try:
            kv = KVStore(graph, pages, load.model.kv)
            break
        except (OSError, OverflowError) as error:
            if pages == least:
                raise LoadError(
                    f"cannot map a KV pool of {pages * PAGE_TOKENS:,} tokens "
                    f"({pages * page_bytes / 1e6:,.0f} MB): {error}; lower --kv-tokens"
                ) from None
            pages = max(least, pages // 2)
    if pages < wanted:
        log.warning(
            "memory allows a KV pool of %d tokens, not the %d that would give every lane its "
            "whole context; requests take turns when it is full",
            pages * PAGE_TOKENS,
            wanted * PAGE_TOKENS,
        )
    return kv
