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
    """Return whether a lane is redoing work that once went well, and is still excused for it."""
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
    """Return how far a lane may compute on this plan, which is usually `until`.

    A job with enough strikes to be suspected stops at the end of what it has computed before, so
    that its recomputation and its new work fall in different ticks.
    """
    job = lane.job
    struck = job.strikes >= _STRIKES_TO_SUSPECT
    return job.furthest if struck and lane.computed < job.furthest else until


def record_progress(lane: Lane, now_s: float) -> None:
    """Record that a lane had a step, and clear its job's strikes if it got further than ever."""
    job, lane.stepped = lane.job, True
    job.progress_s = now_s
    if lane.computed > job.furthest:
        job.furthest = lane.computed
        job.strikes = job.solo_deaths = 0


def record_death(running: list[Lane], *, alone: bool) -> list[Job]:
    """Give a strike to each job that ran when its worker died. Return those that must now fail."""
    for lane in running:
        lane.job.solo_deaths += alone and not _is_recomputing(lane)
        lane.job.strikes += 1
    return [lane.job for lane in running if lane.job.solo_deaths >= SOLO_DEATHS_TO_FAIL]
