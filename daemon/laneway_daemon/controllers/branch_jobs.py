"""Each branch of a controlled request has one job in the worker pool.

A job only ever grows by a draw. For any other change it is replaced, and a fork is one more job.
The prefix cache then gives the new job its KV, and preemption and worker deaths need nothing new.
"""

import asyncio
import time

from msgspec.structs import replace

from laneway_abi.errors import ControllerFailed, Error
from laneway_abi.protocol.options import Options, Temperature
from laneway_abi.protocol.records import Usage
from laneway_abi.protocol.requests import Ticket
from laneway_abi.shared_memory.references import RingRef, RingShape
from laneway_daemon.controllers.branch import Branch, ImpossibleChoice
from laneway_daemon.scheduler.job import AllowedDraw, Job, MaskRing
from laneway_daemon.serving import admission
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.serving.timer import RequestTimer
from laneway_daemon.workers.rings import LaneOutput

_BRANCH_SHIFT = 40  # keeps a fork's draws apart from those of the option `branch`


class _DrawListener:
    """This receives a job's output from the worker pool, so that `BranchJobs` can await it.

    The future `drawn` resolves to the next sampled token, or to the job's error.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.failure: Error | None = None  # it may come while a token still waits to be taken
        self.drawn: asyncio.Future[int | Error] = asyncio.get_running_loop().create_future()

    def on_output(self, output: LaneOutput) -> None:
        """Resolve `drawn` with the sampled token, or with an error if the mask was unreadable."""
        if output.end == "failed":
            self.on_failure(ControllerFailed(f"its mask could not be read: {output.failure}"))
        elif output.tokens and not self.drawn.done():
            self.drawn.set_result(output.tokens[0])

    def on_logits_ring(self, shape: RingShape, read_fd: int) -> None:
        """Raise AssertionError, since a request under a controller never asks for logits."""
        raise AssertionError("a controlled request has no logits")

    def on_failure(self, error: Error) -> None:
        """Record the job's error, and resolve `drawn` with it unless a token is waiting there."""
        self.failure = error
        if not self.drawn.done():
            self.drawn.set_result(error)


class BranchJobs:
    """This keeps a scheduler job for each branch (forked reply) of a controller's request.

    `ControlledReply` samples one token at a time through it, and has a job replaced whenever its
    branch changes in any other way.
    """

    masks: MaskRing

    def __init__(self, handle: RequestHandle, ticket: Ticket, options: Options) -> None:
        model = self._model = handle.model
        self.timer = RequestTimer(model.workers)
        self._handle, self._workers = handle, model.workers
        self._ticket, self._options = ticket, options
        self._settings = admission.lane_settings(ticket, options, model, None)
        self._listeners: dict[int, _DrawListener] = {}
        self._first: Job | None = None  # the first job to get a lane, or until then the latest

    def replace_job(self, branch: Branch) -> None:
        """Remove a branch's job, and submit a new one with the branch's present tokens, if any.

        The worker prefills those tokens while the controller works on its next choice.
        """
        self.remove_job(branch.number)
        if not branch.tokens:
            return
        job, first = self._new_job(branch), self._first
        if first and first.lane_given_s is not None:  # so the queue and the cache count it once
            job.lane_given_s, job.cached_tokens = first.lane_given_s, first.cached_tokens
            job.disk_cached_tokens = first.disk_cached_tokens
        else:
            self._first = job
        listener = self._listeners[branch.number] = _DrawListener(job)
        self._workers.check_can_serve()
        self._workers.add(job, listener, new_request=not first)
        if not first:
            self.timer.start(job)

    def allow_draw(self, branch: Branch, mask: RingRef) -> None:
        """Let a branch's job sample one token from those that the controller's `mask` allows.

        Raise the job's error if it has failed, or ImpossibleChoice if the branch has no job.
        """
        if not (listener := self._listeners.get(branch.number)):
            raise ImpossibleChoice("it asked for a draw with no token before it")
        if listener.failure:
            raise listener.failure
        self._workers.allow_draw(listener.job, AllowedDraw(branch.draws, mask))

    async def wait_for_draw(self, branch: Branch) -> int:
        """Wait for the token that `allow_draw` let a branch sample, or raise its job's error."""
        listener = self._listeners[branch.number]
        if isinstance(token := await listener.drawn, Error):
            raise token
        listener.drawn = asyncio.get_running_loop().create_future()
        self.timer.record_token(listener.job)
        return token

    def remove_job(self, number: int) -> None:
        """Take a branch's job out of the worker pool, if it has one."""
        if listener := self._listeners.pop(number, None):
            self._workers.remove(listener.job)

    def finish(self, number: int) -> None:
        """Record the end time of branch `number`, and remove its job from the worker pool."""
        if listener := self._listeners.get(number):
            self.timer.stop(listener.job)
        self.remove_job(number)

    def close(self) -> None:
        """Remove all of the request's remaining jobs from the worker pool, recording their end."""
        for number in list(self._listeners):
            self.finish(number)

    def usage(self, prompt_tokens: int, generated: int) -> Usage:
        """Return the request's usage, with the times of its first job that got a lane."""
        characters = self._ticket.prompt_characters
        if not self._first:
            return Usage(prompt_tokens, characters, 0, generated)
        return self.timer.usage(self._first, prompt_tokens, characters, generated)

    def _new_job(self, branch: Branch) -> Job:
        """Build a job from a branch's tokens that samples only under the controller's masks."""
        settings, options, handle = self._settings, self._options, self._handle
        if branch.temperature is not None:
            changed = _with_temperature(options, branch.temperature)
            settings = admission.lane_settings(self._ticket, changed, self._model, None)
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
        job.progress_s, job.message_ends = time.monotonic(), self._model.eos_tokens
        job.append(branch.tokens)
        return job


def _with_temperature(options: Options, temperature: float) -> Options:
    """Return the options with their temperature replaced.

    In a chain of samplers, the new temperature takes the place of the first one, or else comes
    last.
    """
    if (chain := options.samplers) is None:
        return replace(options, temperature=temperature)
    at = next((i for i, s in enumerate(chain) if isinstance(s, Temperature)), len(chain))
    later = [stage for stage in chain[at:] if not isinstance(stage, Temperature)]
    return replace(options, samplers=[*chain[:at], Temperature(temperature), *later])
