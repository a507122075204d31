"""The lanes and workers, as `status` reports them. It shows no one's text."""

from laneway_abi.records import LaneStatus, WorkerStatus, WorkerUse
from laneway_daemon.machine import process_use
from laneway_daemon.workers.crew import Crew


def lane_statuses(crew: Crew) -> list[LaneStatus]:
    return [
        LaneStatus(
            worker=index,
            priority=lane.job.priority,
            state="paused" if lane.job.blocked else "decode" if lane.decoding else "prefill",
            prompt_tokens=lane.job.settings.prompt_tokens,
            computed_tokens=lane.computed,
            generated_tokens=lane.job.generated,
        )
        for index, supervisor in enumerate(crew.supervisors)
        for lane in supervisor.scheduler.lanes
    ]


def worker_statuses(crew: Crew) -> list[WorkerStatus]:
    statuses = []
    for supervisor, share in zip(crew.supervisors, crew.shares, strict=True):
        info, seating, process = supervisor.info, supervisor.scheduler.seating, supervisor.process
        use = process_use(process.pid) if process else WorkerUse()
        statuses.append(
            WorkerStatus(
                pid=process.pid if process else None,
                ready=supervisor.ready,
                confined=bool(process and process.confined),
                restarts=supervisor.restarts,
                kernels=info.kernels if info else None,
                threads=share.threads,
                decode_threads=share.decode_threads,
                kv_tokens=info.blocks * info.block_tokens if info else 0,
                kv_tokens_used=seating.ledger.used * seating.ledger.block_tokens if seating else 0,
                cpu_ms=use.cpu_ms,
                memory_bytes=use.memory_bytes,
            )
        )
    return statuses
