"""A worker builds its native engine here, from the daemon's `Load` message."""

import logging
from math import ceil

from laneway_abi.processes.plans import Load
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import LoadError, check_context
from laneway_engine.kernels.binding import KV_CODES, PAGE_TOKENS, KernelFamily
from laneway_engine.native.cache_shape import CacheShape
from laneway_engine.native.engine import NativeEngine
from laneway_engine.native.kv import KVStore

log = logging.getLogger(__name__)

_SMALLEST_DEFAULT_PAGES = 16
_CHECKPOINTS = 8  # for each lane, in the default pool


def load_engine(
    weights: PackedWeights, load: Load, family: KernelFamily
) -> tuple[NativeEngine, str]:
    """Build the native engine and its KV pool, and return it with a description for the log."""
    if load.model.kv not in KV_CODES:
        raise LoadError(
            f"--kv {load.model.kv} is for GGUF models; this one takes {', '.join(KV_CODES)}"
        )
    weights.advise(experts_fit=load.experts_fit)
    graph = weights.layout.graph
    check_context(load.model.context, graph.context)
    context = load.model.context or graph.context
    kv = _reserve_kv(CacheShape(weights, load.model.kv, context), load, context)
    max_rows = max(load.max_rows, context * graph.whole_inputs)
    engine = NativeEngine(
        weights,
        kv,
        family,
        threads=load.threads,
        decode_threads=load.decode_threads,
        lanes=load.lanes,
        max_rows=max_rows,
        context=context,
        decode_choices=load.decode_choices,
        thread_cpus=load.thread_cpus,
    )
    state = kv.shape.cost.at_rest(-(-context // PAGE_TOKENS)) * PAGE_TOKENS
    return engine, (
        f"{len(graph.kv_layers)} layers of KV, {weights.layout.weight_type} weights, "
        f"{engine.bytes_per_token / 1e6:.1f} MB read per token, {family.name} kernels, "
        f"{load.threads} threads ({load.decode_threads} for decode), "
        f"{load.model.kv} KV pool of {kv.pages * PAGE_TOKENS:,} tokens"
        + (f", of which a state takes {state:,}" if state else "")
    )


def _reserve_kv(shape: CacheShape, load: Load, context: int) -> KVStore:
    """Map the memory of the KV pool and return it, or raise LoadError if it does not fit.

    A size set by --kv-tokens is never reduced. It counts tokens in every layer, and each lane's
    recurrent states come on top. The default is a whole context for every lane, cut to the memory
    budget and then halved until it can be mapped, but not below `_SMALLEST_DEFAULT_PAGES` for one.
    """
    page_bytes, cost = shape.page_bytes, shape.cost
    if load.pool_pages:
        wanted = least = pages = load.pool_pages
    elif load.model.kv_tokens is not None:
        pages = -(-load.model.kv_tokens // PAGE_TOKENS)
        pages += ceil(pages * cost.window_weight) + 2 * load.lanes * cost.recurrent
        wanted = least = pages
    else:
        each = -(-context // PAGE_TOKENS)
        wanted = load.lanes * (each + cost.running(each) + _CHECKPOINTS * cost.at_rest(each))
        least = min(wanted, _SMALLEST_DEFAULT_PAGES + cost.running(_SMALLEST_DEFAULT_PAGES))
        pages = max(least, min(wanted, load.kv_budget_bytes // page_bytes))
    while True:
        try:
            kv = KVStore(shape, pages, lanes=load.lanes, max_rows=load.max_rows)
            break
        except (OSError, OverflowError) as error:
            if pages == least:
                raise LoadError(
                    f"cannot map a KV pool of {pages * PAGE_TOKENS:,} tokens "
                    f"({pages * page_bytes / 1e6:,.0f} MB): {error}; lower --kv-tokens"
                ) from None
            pages = max(least, pages // 2)
    if pages < wanted and not load.pool_pages:
        log.warning(
            "memory allows a KV pool of %d tokens, not the %d that would give every lane its "
            "whole context; requests take turns when it is full",
            pages * PAGE_TOKENS,
            wanted * PAGE_TOKENS,
        )
    return kv
