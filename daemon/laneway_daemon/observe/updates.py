"""A watcher of the lanes is sent these records. Times are milliseconds on one daemon's clock."""

from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.options import Priority

Place = Literal["queued", "lane", "preempted"]
Work = Literal["prefill", "decode"]


class Steps(Struct):
    """This is a run of one lane's back-to-back prefill or decode steps, for the timeline.

    It holds when the run began and ended, and how many tokens it computed.
    """

    kind: Work
    began_ms: float
    ended_ms: float
    tokens: int


class Stay(Struct, omit_defaults=True):
    """This is a period in the timeline when a request was queued, in a lane or preempted.

    `ended_ms` is None while it lasts. A period in a lane also has the worker, the lane and its
    steps.
    """

    place: Place
    began_ms: float
    ended_ms: float | None = None
    worker: int | None = None
    lane: int | None = None  # counted from 0 in its worker
    steps: list[Steps] = []  # since the last update


class TimelineEntry(Struct, frozen=True):
    """An entry describes one request to those who watch the timeline.

    It has the request's token counts, and when it was queued, in a lane or preempted since the last
    update.
    """

    id: int  # means nothing outside the timeline
    priority: Priority
    prompt_tokens: int
    generated_tokens: int
    stays: list[Stay]  # those that ended since the last update, and the present one


class WorkerLanes(Struct, frozen=True):
    """This gives a worker's number, its model's name and its lane count, in a timeline `Update`."""

    worker: int
    model: str
    lanes: int


class Update(Struct, frozen=True):
    """This is one snapshot from `Timeline.watch`: the workers, the queue length and the requests.

    Each stands alone, so a watcher that misses some loses only history.
    """

    now_ms: float
    workers: list[WorkerLanes]
    waiting: int  # may be more than are listed
    requests: list[TimelineEntry]
