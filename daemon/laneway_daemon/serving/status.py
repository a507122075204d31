"""A status reports the models, workers and lanes. It shows no one's text."""

import os

from laneway_abi.model_spec import EngineChoice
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
from laneway_daemon.serving.registry import ModelRegistry, RegistryEntry
from laneway_daemon.workers.sizing import CpuShare
from laneway_daemon.workers.supervisor import Supervisor

_NOT_CHOSEN = EngineChoice("native", "")  # released clients accept only the two engines' names
_FORMATS = {True: "gguf", False: "safetensors"}


def build_status(
    registry: ModelRegistry, totals: Totals, open_requests: int, unready: str
) -> Status:
    """Return a daemon's status, from the state of each of its models.

    `unready` says why the daemon cannot serve whatever their state, if that is so.
    """
    supervisors = [
        (entry.spec.name, *each)
        for entry in registry.all_entries
        if (processes := entry.processes)
        for each in zip(processes.workers.supervisors, processes.workers.shares, strict=True)
    ]
    entries = list(registry.entries.values())
    models = list(map(_model_status, entries))
    first = models[0] if models else ModelStatus("", "unloaded", "", "native")
    workers = [_worker_status(*each) for each in supervisors]
    lanes = [
        _lane_status(index, lane)
        for index, (_, supervisor, _) in enumerate(supervisors)
        for lane in supervisor.scheduler.lanes
    ]
    texts = [entry.model.text_info for entry in entries if entry.model]
    confined = all(t.confined for t in texts) and all(w.confined for w in workers if w.ready)
    detail = unready or _why_none_serves(models)
    return Status(
        ready=not detail,
        detail=detail,
        version=RELEASE,
        pid=os.getpid(),
        model=first.name,
        weights=first.weights or (entries[0].spec.weights if entries else ""),
        context=first.context,
        fingerprint=first.fingerprint,
        confined=bool(texts) and confined,
        queued=max(0, open_requests - len(lanes)),
        lanes=lanes,
        workers=workers,
        totals=totals,
        models=models,
    )


def _why_none_serves(models: list[ModelStatus]) -> str:
    """Return why no model can serve, or an empty string if one can.

    A model that will load when it is asked for counts as able to serve. So does an empty library.
    """
    if len(models) == 1 and models[0].state == "loading":
        return "loading the model"
    return models[0].detail if models and all(model.detail for model in models) else ""


def _model_status(entry: RegistryEntry) -> ModelStatus:
    """Describe one model, whether or not it is loaded."""
    processes, model = entry.processes, entry.model
    if not (processes and model):
        state: ModelState = "loading" if processes else "failed" if entry.failure else "unloaded"
        engine, reason = entry.choice or entry.spec.settled_choice or _NOT_CHOSEN
        return ModelStatus(
            entry.spec.name,
            state,
            entry.failure,
            engine,
            engine_reason=reason,
            format=_FORMATS[entry.spec.is_gguf],
            kind=entry.kind,
        )
    running = any(supervisor.ready for supervisor in model.workers.supervisors)
    return ModelStatus(
        model.spec.name,
        "failed" if model.workers.failure else "ready",
        "" if running else model.workers.failure or "restarting a worker",
        model.choice.engine,
        model.engine_info.weights,
        model.spec.kv,
        model.context,
        model.fingerprint,
        model.engine_info.reproducible,
        processes.memory_bytes,
        model.choice.reason,
        _FORMATS[model.is_gguf],
        model.kind,
        model.engine_info.device,
    )


def _lane_status(worker: int, lane: Lane) -> LaneStatus:
    """Describe one lane of the worker with this index."""
    return LaneStatus(
        worker=worker,
        priority=lane.job.priority,
        state="paused" if lane.job.blocked else lane.work,
        prompt_tokens=lane.job.settings.prompt_tokens,
        computed_tokens=lane.computed,
        generated_tokens=lane.job.generated,
    )


def _worker_status(model: str, supervisor: Supervisor, share: CpuShare) -> WorkerStatus:
    """Describe one worker, whether or not its process is running."""
    info, lane_table, process = supervisor.info, supervisor.scheduler.lane_table, supervisor.process
    use = process_use(process.pid) if process else WorkerUse()
    return WorkerStatus(
        pid=process.pid if process else None,
        ready=supervisor.ready,
        confined=bool(process and process.confined),
        restarts=supervisor.restart_loop.restarts,
        kernels=info.kernels if info else None,
        threads=share.threads,
        decode_threads=share.decode_threads,
        kv_tokens=info.pages * info.page_tokens if info else 0,
        kv_tokens_used=lane_table.pages.used * lane_table.pages.page_tokens if lane_table else 0,
        cpu_ms=use.cpu_ms,
        memory_bytes=use.memory_bytes,
        model=model,
    )
