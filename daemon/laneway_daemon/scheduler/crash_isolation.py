"""Crash isolation finds a job that kills workers, and spares those that only ran beside it.

A job gets a strike for each death that it was running in, and loses them all by getting further
than it ever has. It is not suspected while it recomputes tokens that it has computed before, since
that work once went well. That excuse ends if the deaths go on and on, as they do when the job runs
the machine out of memory.
"""

from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.lane_table import Lane

SOLO_DEATHS_TO_FAIL = 3
_STRIKES_TO_SUSPECT = 2
_STRIKES_EXCUSED_WHILE_RECOMPUTING = 12


def _is_recomputing(lane: Lane) -> bool:
    """Return whether a lane is only redoing tokens that its job has computed before.

    Such a job is not blamed for a worker's death. The result is False until the lane has had a
    step, and once the job has run in `_STRIKES_EXCUSED_WHILE_RECOMPUTING` deaths without progress.
    """
    job = lane.job
    return (
        lane.stepped
        and lane.computed < job.furthest
        and job.strikes < _STRIKES_EXCUSED_WHILE_RECOMPUTING
    )


def is_suspect(lane: Lane) -> bool:
    """Return whether a lane's job has been in enough worker deaths that it must run alone."""
    return lane.job.strikes >= _STRIKES_TO_SUSPECT and not _is_recomputing(lane)


def safe_length(lane: Lane, until: int) -> int:
    """Return the sequence length that a lane may reach in the next tick, usually `until`.

    A job that is suspected of killing workers gets `job.furthest` while it is short of that, so
    that its recomputation and its new work fall in different ticks.
    """
    job = lane.job
    struck = job.strikes >= _STRIKES_TO_SUSPECT
    return job.furthest if struck and lane.computed < job.furthest else until


def record_progress(lane: Lane, now_s: float) -> None:
    """Record that a lane had a step, for the aging of jobs and for crash isolation.

    If the job has now computed more tokens than ever, its counts of worker deaths are reset.
    """
    job, lane.stepped = lane.job, True
    job.progress_s = now_s
    if lane.computed > job.furthest:
        job.furthest = lane.computed
        job.strikes = job.solo_deaths = 0


def record_death(running: list[Lane], *, alone: bool) -> list[Job]:
    """Count a worker's death against each running job, and return the jobs that must fail.

    `alone` says that the tick had only one lane. A job must fail after `SOLO_DEATHS_TO_FAIL` such
    deaths without progress.
    """
    for lane in running:
        lane.job.solo_deaths += alone and not _is_recomputing(lane)
        lane.job.strikes += 1
    return [lane.job for lane in running if lane.job.solo_deaths >= SOLO_DEATHS_TO_FAIL]
