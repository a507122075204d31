"""What a watcher of the lanes is sent. Times are in milliseconds on one clock of the daemon's."""

from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.options import Priority

Place = Literal["queued", "lane", "preempted"]
Work = Literal["prefill", "decode"]


class Steps(Struct):
    """Steps of one kind that followed each other without a gap."""

    kind: Work
    began_ms: float
    ended_ms: float
    tokens: int


class Stay(Struct, omit_defaults=True):
    """A request's time in one place. It has no end while it lasts."""

    place: Place
    began_ms: float
    ended_ms: float | None = None
    worker: int | None = None
    lane: int | None = None  # counted from 0 in its worker
    steps: list[Steps] = []  # since the last update


class RequestUpdate(Struct, frozen=True):
    id: int  # means nothing outside the timeline
    priority: Priority
    prompt_tokens: int
    generated_tokens: int
    stays: list[Stay]  # those that ended since the last update, and the present one


class WorkerLanes(Struct, frozen=True):
    worker: int
    model: str
    lanes: int


class Update(Struct, frozen=True):
    """It gives the whole present, so a watcher that misses some loses only history."""

    now_ms: float
    workers: list[WorkerLanes]
    waiting: int  # may be more than are listed
    requests: list[RequestUpdate]
