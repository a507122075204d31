"""A worker loads its draft model beside its own, and measures what drafts cost."""

import logging
from typing import BinaryIO

from msgspec.structs import replace

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.plans import Load
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import Engine, LoadError
from laneway_engine.hooks import draft_model as d
from laneway_engine.kernels.binding import PAGE_TOKENS, KernelFamily
from laneway_engine.native.loading import load_engine
from laneway_engine.worker.ticks import measure_step_s

log = logging.getLogger(__name__)

_CONTEXT = 2 * d.WINDOW_STRIDE + d.LONGEST_DRAFT
_MOST_PADDING = 1024  # the vocabularies of one family differ by unused tokens
_CHECKED_TOKENS = 4


def load_draft_model(
    file: BinaryIO, load: Load, target: Engine, floor_s: float, family: KernelFamily
) -> d.DraftModel | None:
    """Return the draft model for `target`, whose one-token step takes `floor_s`.

    If it cannot draft for that model, log why and return None.
    """
    try:
        if not target.info.can_undo:
            raise LoadError("this model cannot take a wrong guess back on llama.cpp")
        kv_tokens = d.SEQUENCES * (_CONTEXT + 2 * PAGE_TOKENS)
        spec = ModelSpec("", "", kv="auto", context=_CONTEXT, kv_tokens=kv_tokens).on_engine(
            "native"
        )
        own = replace(load, model=spec, lanes=d.SEQUENCES + 1, pool_pages=None, experts_fit=True)
        own = replace(own, prefill_chunk=d.CATCH_UP_TOKENS)
        engine, _ = load_engine(PackedWeights(file, _CONTEXT), own, family)
        if abs(engine.info.vocabulary - target.info.vocabulary) > _MOST_PADDING:
            raise LoadError(
                f"it has {engine.info.vocabulary:,} tokens, and the model has "
                f"{target.info.vocabulary:,}; take a small model of the same family"
            )
    except LoadError as error:
        log.warning("the draft model is not used: %s", error)
        return None
    checks_s = max(0.0, measure_step_s(target, _CHECKED_TOKENS) - floor_s)
    costs = d.DraftCosts(
        measure_step_s(engine) / floor_s, checks_s / (_CHECKED_TOKENS - 1) / floor_s
    )
    log.info("the draft model guesses a token in %.2f of a step, and checking it adds %.2f", *costs)
    return d.DraftModel(engine, family, costs, target.info.vocabulary)
