"""The models, workers and lanes, as `status` reports them. It shows no one's text."""

import os

from laneway_abi.processes.packer import names_gguf
from laneway_abi.protocol.records import (
    LaneStatus,
    ModelState,
    ModelStatus,
    Status,
    Totals,
    WorkerStatus,
    WorkerUse,
)
from laneway_abi.versions import RELEASE
from laneway_daemon.machine import process_use
from laneway_daemon.scheduler.lane_table import Lane
from laneway_daemon.serving.registry import Listing
from laneway_daemon.settings import Settings
from laneway_daemon.workers.sizing import CpuShare
from laneway_daemon.workers.supervisor import Supervisor


def report(
    settings: Settings, listings: list[Listing], totals: Totals, requests: int, *, draining: bool
) -> Status:
    instances = {listing.name: listing.instance for listing in listings if listing.instance}
    supervisors = [
        (name, supervisor, share)
        for name, instance in instances.items()
        for supervisor, share in zip(
            instance.workers.supervisors, instance.workers.shares, strict=True
        )
    ]
    models = [_model(settings, listing) for listing in listings]
    workers = [_worker(*each) for each in supervisors]
    lanes = [
        _lane(i, lane) for i, (_, s, _) in enumerate(supervisors) for lane in s.scheduler.lanes
    ]
    texts = [instance.model.text for instance in instances.values() if instance.model]
    confined = all(t.confined for t in texts) and all(w.confined for w in workers if w.ready)
    detail = "shutting down" if draining else _why_none_serves(models)
    return Status(
        ready=not detail,
        detail=detail,
        version=RELEASE,
        pid=os.getpid(),
        model=models[0].name,
        weights=models[0].weights or settings.weights,
        context=models[0].context,
        fingerprint=models[0].fingerprint,
        confined=bool(texts) and confined,
        queued=max(0, requests - len(lanes)),
        lanes=lanes,
        workers=workers,
        totals=totals,
        models=models,
    )


def _why_none_serves(models: list[ModelStatus]) -> str:
    """A model that will load when it is asked for counts as served."""
    if len(models) == 1 and models[0].state == "loading":
        return "loading the model"
    return models[0].detail if all(model.detail for model in models) else ""


def _model(settings: Settings, listing: Listing) -> ModelStatus:
    instance, name = listing.instance, listing.name
    if not (instance and (model := instance.model)):
        state: ModelState = "loading" if instance else "failed" if listing.failure else "unloaded"
        return ModelStatus(
            name, state, listing.failure, "llama.cpp" if names_gguf(name) else "native"
        )
    running = any(supervisor.ready for supervisor in instance.workers.supervisors)
    return ModelStatus(
        name,
        "failed" if instance.workers.failure else "ready",
        "" if running else instance.workers.failure or "restarting a worker",
        "llama.cpp" if model.engine.kernels == "llama.cpp" else "native",
        model.engine.weights,
        settings.kv,
        model.context,
        model.fingerprint,
        model.engine.reproducible,
        instance.fixed_bytes + instance.kv_bytes,
    )


def _lane(worker: int, lane: Lane) -> LaneStatus:
    return LaneStatus(
        worker=worker,
        priority=lane.job.priority,
        state="paused" if lane.job.blocked else "decode" if lane.decoding else "prefill",
        prompt_tokens=lane.job.settings.prompt_tokens,
        computed_tokens=lane.computed,
        generated_tokens=lane.job.generated,
    )


def _worker(model: str, supervisor: Supervisor, share: CpuShare) -> WorkerStatus:
    info, lane_table, process = supervisor.info, supervisor.scheduler.lane_table, supervisor.process
    use = process_use(process.pid) if process else WorkerUse()
    return WorkerStatus(
        pid=process.pid if process else None,
        ready=supervisor.ready,
        confined=bool(process and process.confined),
        restarts=supervisor.restarts,
        kernels=info.kernels if info else None,
        threads=share.threads,
        decode_threads=share.decode_threads,
        kv_tokens=info.pages * info.page_tokens if info else 0,
        kv_tokens_used=lane_table.pages.used * lane_table.pages.page_tokens if lane_table else 0,
        cpu_ms=use.cpu_ms,
        memory_bytes=use.memory_bytes,
        model=model,
    )
