"""Keeps a job for each branch of a controlled request.

A job only ever grows by a draw. For any other change it is replaced, and a fork is one more job:
the prefix cache then gives the new one its KV, and preemption and worker deaths need nothing new.
"""

import asyncio
import time

from msgspec.structs import replace

from laneway_abi.errors import ControllerFailed, Error
from laneway_abi.protocol.options import Options, Temperature
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Ticket
from laneway_abi.shared_memory.references import RingRef, RingShape
from laneway_daemon.controllers.branch import Branch, Misstep
from laneway_daemon.scheduler.job import AllowedDraw, Job, MaskRing
from laneway_daemon.serving import admission
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.serving.timer import RequestTimer
from laneway_daemon.workers.rings import LaneOutput

_BRANCH_SHIFT = 40  # keeps a fork's draws apart from those of the option `branch`


class _Seat:
    """The listener of one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.failure: Error | None = None  # it may come while a token still waits to be taken
        self.drawn: asyncio.Future[int | Error] = asyncio.get_running_loop().create_future()

    def on_output(self, output: LaneOutput) -> None:
        if output.end == "failed":
            self.on_failure(ControllerFailed(f"its mask could not be read: {output.failure}"))
        elif output.tokens and not self.drawn.done():
            self.drawn.set_result(output.tokens[0])

    def on_logits_ring(self, shape: RingShape, read_fd: int) -> None:
        raise AssertionError("a controlled request has no logits")

    def on_failure(self, error: Error) -> None:
        self.failure = error
        if not self.drawn.done():
            self.drawn.set_result(error)


class Lanes:
    masks: MaskRing

    def __init__(self, handle: RequestHandle, ticket: Ticket, options: Options) -> None:
        model = self._model = handle.model
        self.watch = RequestTimer(model.workers)
        self._handle, self._workers = handle, model.workers
        self._ticket, self._options = ticket, options
        self._settings = admission.lane_settings(ticket, options, model, None)
        self._seats: dict[int, _Seat] = {}
        self._first: Job | None = None  # to get a lane, or else the latest

    def place(self, branch: Branch) -> None:
        """Has its tokens, as they now are, computed while its controller works."""
        self.leave(branch.number)
        if not branch.tokens:
            return
        job, first = self._job(branch), self._first
        if first and first.lane_given_s is not None:  # so the queue and the cache count it once
            job.lane_given_s, job.cached_tokens = first.lane_given_s, first.cached_tokens
        else:
            self._first = job
        seat = self._seats[branch.number] = _Seat(job)
        self._workers.check_can_serve()
        self._workers.add(job, seat, new_request=not first)
        if not first:
            self.watch.start(job)

    def allow(self, branch: Branch, mask: RingRef) -> None:
        if not (seat := self._seats.get(branch.number)):
            raise Misstep("it asked for a draw with no token before it")
        if seat.failure:
            raise seat.failure
        self._workers.allow_draw(seat.job, AllowedDraw(branch.draws, mask))

    async def drawn(self, branch: Branch) -> int:
        seat = self._seats[branch.number]
        if isinstance(token := await seat.drawn, Error):
            raise token
        seat.drawn = asyncio.get_running_loop().create_future()
        self.watch.token(seat.job)
        return token

    def leave(self, number: int) -> None:
        if seat := self._seats.pop(number, None):
            self._workers.remove(seat.job)

    def finish(self, number: int) -> None:
        if seat := self._seats.get(number):
            self.watch.stop(seat.job)
        self.leave(number)

    def close(self) -> None:
        for number in list(self._seats):
            self.finish(number)

    def usage(self, prompt_tokens: int, generated: int) -> Usage:
        characters = self._ticket.prompt_characters
        if not self._first:
            return Usage(prompt_tokens, characters, 0, generated)
        return self.watch.usage(self._first, prompt_tokens, characters, generated)

    def _job(self, branch: Branch) -> Job:
        settings, options, handle = self._settings, self._options, self._handle
        if branch.temperature is not None:
            heated = _with_temperature(options, branch.temperature)
            settings = admission.lane_settings(self._ticket, heated, self._model, None)
        settings = replace(
            settings,
            prompt_tokens=branch.prompt_tokens,
            max_tokens=branch.max_tokens,
            branch=options.branch ^ branch.number << _BRANCH_SHIFT,
            eos_tokens=[],
            stop_tokens=[],
            external_masks=True,
        )
        client, domain, arrived_s = handle.caller.client, handle.cache_domain, handle.arrived_s
        job = Job(settings, options.priority, client, domain, arrived_s, masks=self.masks)
        job.progress_s = time.monotonic()
        job.append(branch.tokens)
        return job


def _with_temperature(options: Options, temperature: float) -> Options:
    """In a chain of samplers it takes the place of the first temperature, or else comes last."""
    if (chain := options.samplers) is None:
        return replace(options, temperature=temperature)
    at = next((i for i, s in enumerate(chain) if isinstance(s, Temperature)), len(chain))
    later = [stage for stage in chain[at:] if not isinstance(stage, Temperature)]
    return replace(options, samplers=[*chain[:at], Temperature(temperature), *later])
