"""A watcher of the lanes is sent these records. Times are milliseconds on one daemon's clock."""

from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.options import Priority

Place = Literal["queued", "lane", "preempted"]
Work = Literal["prefill", "decode"]


class Steps(Struct):
    """This record sums up steps of one kind that followed each other without a gap."""

    kind: Work
    began_ms: float
    ended_ms: float
    tokens: int


class Stay(Struct, omit_defaults=True):
    """A stay is a request's time in one place, such as a lane. It has no end while it lasts."""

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
    """This record names a worker and its model, and says how many lanes it has."""

    worker: int
    model: str
    lanes: int


class Update(Struct, frozen=True):
    """An update gives the whole present state, so a watcher that misses some loses only history."""

    now_ms: float
    workers: list[WorkerLanes]
    waiting: int  # may be more than are listed
    requests: list[TimelineEntry]
