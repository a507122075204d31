"""A controlled reply runs in rounds, in which each branch does what its guest chooses.

Nothing here depends on timing, so a replay from the start gives the same chunks.
"""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from laneway_abi.errors import ControllerFailed
from laneway_abi.processes import controllers as c
from laneway_abi.protocol.answers import Chunk, Finished
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.records import FinishReason
from laneway_abi.protocol.requests import Ticket
from laneway_abi.shared_memory.regions import create_segment
from laneway_abi.shared_memory.rings import new_shape, ring_bytes
from laneway_daemon.controllers.branch import Branch, ImpossibleChoice, ReplyLimits
from laneway_daemon.controllers.branch_jobs import BranchJobs
from laneway_daemon.controllers.chunk_sender import ChunkSender, divergence_error
from laneway_daemon.controllers.spawner import MemoryFile, Spawner, TaskChannel
from laneway_daemon.restarts import TASK_ATTEMPTS, ChildDied, RestartLoop
from laneway_daemon.scheduler.job import MaskRing
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.text.messages import Encoded, EncodeFragment
from laneway_daemon.text.reply import ReplyText

_LONG_SPLICE_TOKENS = 256  # their text takes milliseconds, so other requests get a turn after it


class ControllerSetup(NamedTuple):
    """`ControllerPlugin` gathers this for `ControlledReply` to start a request's controller.

    It holds the compiled module, the vocabulary's trie, `controller_arg`, the ticket and the
    limits.
    """

    code: MemoryFile
    trie: MemoryFile
    argument: bytes
    ticket: Ticket
    priority: Priority
    limits: c.Limits
    max_steps: int
    max_idle_steps: int


class ControlledReply:
    """This generates one request's output as its WebAssembly controller directs.

    In each round it asks the controller what every branch (forked reply) does next, and samples,
    edits, forks or ends it. If the controller's process dies, it reruns the request.
    """

    def __init__(
        self,
        setup: ControllerSetup,
        limits: ReplyLimits,
        text: ReplyText,
        spawner: Spawner,
        jobs: BranchJobs,
        sender: ChunkSender,
        model: LoadedModel,
    ) -> None:
        self._setup, self._limits, self._text, self._spawner = setup, limits, text, spawner
        self._jobs, self._sender, self._model = jobs, sender, model
        self._task = asyncio.current_task()
        self._client_reading = asyncio.Event()
        self._cancelled = False
        self._reset()

    async def run(self) -> Finished:
        """Stream output until every branch has ended or `end` is called, and return `Finished`.

        Raise ControllerFailed if the controller fails, or Unavailable if a rerun after a crash does
        not repeat what the client has received.
        """
        try:
            await self._run_with_restarts()
            if self._sender.replaying:
                raise divergence_error()
        except asyncio.CancelledError:
            if not self._cancelled:
                raise
            self._cancel_branches()
        finally:
            self._sender.flush()
        last, request_id = self._last, self._sender.request_id
        return Finished(
            request_id,
            Chunk(request_id, "", []),
            "cancelled" if self._cancelled else last.finish_reason or "length",
            self._jobs.usage(self._prompt_tokens, self._sender.tokens),
            self._jobs.timer.resources,
            last.stop_string,
            last.number,
        )

    def end(self, reason: FinishReason) -> None:
        """Cancel generation, ignoring `reason`, so that `run` finishes as "cancelled"."""
        if self._task and not self._cancelled:
            self._cancelled = True
            self._task.cancel()

    def pause(self, paused: bool) -> None:
        """Stop asking the controller for further steps if `paused`, or else resume."""
        (self._client_reading.clear if paused else self._client_reading.set)()

    def release_rows(self, count: int) -> None:
        """Do nothing, since a controlled reply sends no logits."""

    def _reset(self) -> None:
        """Discard all branches and counts, so that the request can run from its start."""
        self._sender.rewind()
        self._last = Branch([], self._text, self._limits)  # the first branch of the latest round
        self._branches = {0: self._last}
        self._steps = self._prompt_tokens = 0

    async def _run_with_restarts(self) -> None:
        """Run the request, and rerun it from the start whenever its controller's process dies.

        Raise ControllerFailed after `TASK_ATTEMPTS` deaths without getting any further.
        """
        restarts, furthest = RestartLoop("a controller's process", attempts=TASK_ATTEMPTS), 0

        async def once() -> None:
            """Run the request once. If its process dies, note any progress and reset."""
            nonlocal furthest
            try:
                await self._run_once()
            except ChildDied:
                if self._steps > furthest:
                    furthest = self._steps
                    restarts.note_progress()
                self._reset()
                raise

        try:
            await restarts.run(once)
        except ChildDied:
            raise ControllerFailed(
                "the controller's process keeps dying; see the daemon's log"
            ) from None

    async def _run_once(self) -> None:
        """Start a process for the controller, give it the prompt, and generate to the end.

        Raise ChildDied if that process dies or hangs.
        """
        setup, model = self._setup, self._model
        shape = new_shape(setup.limits.forks, -(-model.vocabulary_size // 32))
        with (
            closing(create_segment(ring_bytes(shape))) as ring,
            closing(self._spawner.open()) as channel,
            closing(self._jobs),
        ):
            self._jobs.masks = MaskRing(shape, ring.read_fd)
            prompt, eos_tokens = setup.ticket.prompt, model.eos_tokens
            start = c.Start(setup.limits, setup.argument, prompt, eos_tokens, shape)
            fds = [setup.code.fd, setup.trie.fd, ring.write_fd]
            prompted = await self._ask(channel, start, fds)
            assert isinstance(prompted, c.Prompted)
            self._start_first_branch(prompted)
            await self._run_rounds(channel)

    def _start_first_branch(self, prompted: c.Prompted) -> None:
        """Create branch 0 from the prompt that the controller returned, and give it a job."""
        self._prompt_tokens, context = len(prompted.prompt), self._limits.context
        branch = self._last = self._branches[0] = Branch(prompted.prompt, self._text, self._limits)
        branch.record_log(prompted.log, prompted.writes)
        if self._prompt_tokens > context:
            reason = f"its prompt has {self._prompt_tokens} tokens, and the context holds {context}"
            raise self._report_failure(branch, reason)
        if not branch.max_tokens:
            branch.finish("length")
        self._publish(branch, tokens_changed=True)

    async def _run_rounds(self, channel: TaskChannel) -> None:
        """Ask the controller for each branch's next step and apply it, until all have ended.

        Raise ControllerFailed past `--controller-steps` or `--controller-idle-steps`.
        """
        changes, idle, setup = [c.Change(0)], 0, self._setup
        while changes := [change for change in changes if change.branch in self._branches]:
            self._last = self._branches[changes[0].branch]
            self._steps += len(changes)
            if self._steps > setup.max_steps:
                reason = f"it took more than {setup.max_steps:,} steps (--controller-steps)"
                raise self._report_failure(self._last, reason)
            if idle > setup.max_idle_steps:
                reason = (
                    f"it did nothing for {setup.max_idle_steps:,} steps (--controller-idle-steps)"
                )
                raise self._report_failure(self._last, reason)
            await self._client_reading.wait()
            decided = await self._ask(channel, c.Round(changes))
            assert isinstance(decided, c.Decided)
            changes = await self._apply_outcomes(decided.outcomes)
            busy = any(change != c.Change(change.branch) for change in changes)
            idle = 0 if busy else idle + 1

    async def _apply_outcomes(self, outcomes: list[c.Outcome]) -> list[c.Change]:
        """Fork, end, sample or edit each branch as the controller chose, and stream the results.

        Return the token changes to tell the controller next. All sampling is started before any is
        awaited, so that one forward pass serves every branch.
        """
        choices: list[c.Choice] = []
        for outcome in outcomes:
            branch = self._branches[outcome.branch]
            for choice in outcome.choices[1:]:
                self._branches[choice.branch] = branch.fork(choice.branch)
                self._publish(self._branches[choice.branch], tokens_changed=True)
            branch.record_log(outcome.log, outcome.writes)
            if not outcome.choices:
                branch.finish("eos")
                self._publish(branch)
            choices += outcome.choices
        choices.sort(key=lambda choice: choice.branch)
        changes = []
        try:
            for choice in choices:
                branch = self._branches[choice.branch]
                if choice.temperature not in (None, branch.temperature):
                    branch.temperature = choice.temperature
                    self._jobs.replace_job(branch)
                if choice.mask:
                    self._jobs.allow_draw(branch, choice.mask)
            for choice in choices:
                branch = self._branches[choice.branch]
                drawn = await self._jobs.wait_for_draw(branch) if choice.mask else None
                change, spliced = branch.apply(choice, drawn)
                changes.append(change)
                self._publish(branch, tokens_changed=spliced)
                if spliced:
                    self._steps += len(change.tokens)
                    if len(change.tokens) > _LONG_SPLICE_TOKENS:
                        await asyncio.sleep(0)
        except ImpossibleChoice as error:
            raise self._report_failure(branch, str(error)) from None
        return changes

    async def _ask(self, channel: TaskChannel, order: c.Order, fds: Sequence[int] = ()) -> c.Report:
        """Send the controller's process a message, and return its answer or raise ControllerFailed.

        Any `Tokenize` request that it makes meanwhile is answered through the model's text process.
        """
        report = await channel.ask(order, fds)
        while isinstance(report, c.Tokenize):
            task = EncodeFragment(report.text)
            encoded = await self._model.text.perform(task, self._setup.priority, Encoded)
            report = await channel.ask(c.Tokenized(encoded.tokens))
        if isinstance(report, c.Failure):
            branch = self._branches[report.branch]
            branch.record_log(report.log)
            raise self._report_failure(branch, report.reason)
        return report

    def _publish(self, branch: Branch, *, tokens_changed: bool = False) -> None:
        """Send a branch's unsent output to the client, and bring its job up to date.

        A finished branch is forgotten, and its job removed. With `tokens_changed`, any other gets a
        new job.
        """
        if branch.finish_reason:
            del self._branches[branch.number]
            self._jobs.finish(branch.number)
        elif tokens_changed:
            self._jobs.replace_job(branch)
        if chunk := branch.take_chunk():
            self._sender.send(chunk)

    def _cancel_branches(self) -> None:
        """Finish every live branch as cancelled, and tell the client.

        During a replay nothing is sent, since the client already has more than the branches do.
        """
        for branch in [] if self._sender.replaying else list(self._branches.values()):
            branch.finish("cancelled")
            self._publish(branch)

    def _report_failure(self, branch: Branch, reason: str) -> ControllerFailed:
        """Send a branch's unsent output, and return a ControllerFailed for the caller to raise.

        Its message has `reason` and the end of the controller's log.
        """
        if not self._sender.replaying:
            self._publish(branch)
        where = f" in branch {branch.number}" if branch.number else ""
        log = f"\nThe end of its log:\n{branch.log.rstrip()}" if branch.log.strip() else ""
        return ControllerFailed(f"the controller failed{where}: {reason}{log}")
