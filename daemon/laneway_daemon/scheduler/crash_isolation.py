"""Finds a request that kills workers, without failing those that only happened to be there.

A lane gets a strike for each death, and loses them all by getting further than it ever has. While
it recomputes tokens that it has computed before, it is not suspected, since that work once went
well; unless the deaths go on and on, as they do when it runs the machine out of memory.
"""

from laneway_daemon.scheduler.job import Job
from laneway_daemon.scheduler.lane_table import Lane

SOLO_DEATHS_TO_FAIL = 3
_STRIKES_TO_SUSPECT = 2
_STRIKES_OF_PATIENCE = 12


def _is_recomputing(lane: Lane) -> bool:
    job = lane.job
    return lane.stepped and lane.computed < job.furthest and job.strikes < _STRIKES_OF_PATIENCE


def is_suspect(lane: Lane) -> bool:
    """A suspect runs alone."""
    return lane.job.strikes >= _STRIKES_TO_SUSPECT and not _is_recomputing(lane)


def safe_length(lane: Lane, until: int) -> int:
    """Keeps a suspect's recomputation and its new work in different ticks."""
    job = lane.job
    struck = job.strikes >= _STRIKES_TO_SUSPECT
    return job.furthest if struck and lane.computed < job.furthest else until


def record_progress(lane: Lane, now_s: float) -> None:
    job, lane.stepped = lane.job, True
    job.progress_s = now_s
    if lane.computed > job.furthest:
        job.furthest = lane.computed
        job.strikes = job.solo_deaths = 0


def record_death(running: list[Lane], *, alone: bool) -> list[Job]:
    """Records a death, and gives the jobs that must now fail."""
    for lane in running:
        lane.job.solo_deaths += alone and not _is_recomputing(lane)
        lane.job.strikes += 1
    return [lane.job for lane in running if lane.job.solo_deaths >= SOLO_DEATHS_TO_FAIL]
