"""Placement chooses a worker for each job, and moves waiting jobs to workers that have room."""

from laneway_daemon.scheduler.job import Job, common_prefix
from laneway_daemon.scheduler.scheduler import Scheduler

_TOKENS_PER_RIVAL = 64  # each job already there outweighs this much shared prefix
_RECENT_JOBS = 32


def choose_scheduler(job: Job, schedulers: list[Scheduler]) -> Scheduler:
    """Return the scheduler of the best worker for a new job.

    A worker that is up beats one that is down. After that, the longest prefix shared with its cache
    or its recent jobs wins, less `_TOKENS_PER_RIVAL` for each job that would compete there.
    """
    if len(schedulers) == 1:
        return schedulers[0]

    def merit(scheduler: Scheduler) -> tuple[bool, int]:
        """Score a worker: first by being up, then by its shared prefix less its competing jobs."""
        jobs, lane_table = scheduler.jobs, scheduler.lane_table
        recent = [other for other in jobs[-_RECENT_JOBS:] if other.cache_domain == job.cache_domain]
        shared = [common_prefix(other.tokens, job.reusable) for other in recent]
        if lane_table:
            shared.append(lane_table.cached_prefix(job)[1])
        rivals = [
            other
            for other in jobs
            if job.priority != "interactive" or other.priority == job.priority
        ]
        return lane_table is not None, max(shared, default=0) - _TOKENS_PER_RIVAL * len(rivals)

    return max(schedulers, key=merit)


def jobs_without_lanes(scheduler: Scheduler) -> list[Job]:
    """Return a worker's runnable waiting jobs that are left once its free lanes are filled.

    While the worker is down, that is all of its runnable jobs.
    """
    free_lanes = scheduler.max_lanes - len(scheduler.lanes) if scheduler.lane_table else 0
    return [job for job in scheduler.waiting if not job.blocked][free_lanes:]


def steal_jobs(thief: Scheduler, schedulers: list[Scheduler]) -> list[Job]:
    """Move waiting jobs from the other workers to `thief`, and return them.

    It takes every runnable job of a worker that is down, and then fills its free lanes with jobs
    that other workers have no lane for.
    """
    offers = [
        (other, job)
        for other in schedulers
        if other is not thief
        for job in jobs_without_lanes(other)
    ]
    taken = [offer for offer in offers if not offer[0].lane_table]
    room = max(0, thief.max_lanes - len(thief.jobs) - len(taken))
    taken += [offer for offer in offers if offer[0].lane_table][:room]
    for other, job in taken:
        other.remove(job)
        thief.add(job)
    return [job for _, job in taken]
