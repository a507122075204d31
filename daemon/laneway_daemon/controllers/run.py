"""A request under a controller: in each round its branches ask their guests, and then obey.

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
from laneway_daemon.controllers.branch import Bounds, Branch, Misstep
from laneway_daemon.controllers.lanes import Lanes
from laneway_daemon.controllers.outbox import Outbox, diverged
from laneway_daemon.controllers.spawner import Channel, Product, Spawner
from laneway_daemon.restarts import TASK_ATTEMPTS, ChildDied, RestartLoop
from laneway_daemon.scheduler.job import MaskRing
from laneway_daemon.serving.model import LoadedModel
from laneway_daemon.text.messages import Encoded, EncodeFragment
from laneway_daemon.text.reply import ReplyText

_LONG_SPLICE_TOKENS = 256  # their text takes milliseconds, so other requests get a turn after it


class Program(NamedTuple):
    code: Product
    trie: Product
    argument: bytes
    ticket: Ticket
    priority: Priority
    limits: c.Limits
    steps: int
    idle_steps: int


class Run:
    def __init__(
        self,
        program: Program,
        bounds: Bounds,
        text: ReplyText,
        spawner: Spawner,
        lanes: Lanes,
        outbox: Outbox,
        model: LoadedModel,
    ) -> None:
        self._program, self._bounds, self._text, self._spawner = program, bounds, text, spawner
        self._lanes, self._outbox, self._model = lanes, outbox, model
        self._task = asyncio.current_task()
        self._read = asyncio.Event()  # the client is reading
        self._cancelled = False
        self._reset()

    async def to_end(self) -> Finished:
        try:
            await self._outlive_deaths()
            if self._outbox.replaying:
                raise diverged()
        except asyncio.CancelledError:
            if not self._cancelled:
                raise
            self._stop_branches()
        finally:
            self._outbox.flush()
        last, request_id = self._last, self._outbox.request_id
        return Finished(
            request_id,
            Chunk(request_id, "", []),
            "cancelled" if self._cancelled else last.finish_reason or "length",
            self._lanes.usage(self._prompt_tokens, self._outbox.tokens),
            self._lanes.watch.resources,
            last.stop_string,
            last.number,
        )

    def end(self, reason: FinishReason) -> None:
        if self._task and not self._cancelled:
            self._cancelled = True
            self._task.cancel()

    def pause(self, paused: bool) -> None:
        (self._read.clear if paused else self._read.set)()

    def release_rows(self, count: int) -> None:
        """It has no logits."""

    def _reset(self) -> None:
        self._outbox.rewind()
        self._last = Branch([], self._text, self._bounds)  # the first branch of the latest round
        self._branches = {0: self._last}
        self._steps = self._prompt_tokens = 0

    async def _outlive_deaths(self) -> None:
        """Run the request, and replay it from the start whenever its controller's process dies."""
        restarts, furthest = RestartLoop("a controller's process", attempts=TASK_ATTEMPTS), 0

        async def once() -> None:
            nonlocal furthest
            try:
                await self._attempt()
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

    async def _attempt(self) -> None:
        program, model = self._program, self._model
        shape = new_shape(program.limits.forks, -(-model.vocabulary // 32))
        with (
            closing(create_segment(ring_bytes(shape))) as ring,
            closing(self._spawner.open()) as channel,
            closing(self._lanes),
        ):
            self._lanes.masks = MaskRing(shape, ring.read_fd)
            prompt, eos_tokens = program.ticket.prompt, model.eos_tokens
            start = c.Start(program.limits, program.argument, prompt, eos_tokens, shape)
            fds = [program.code.fd, program.trie.fd, ring.write_fd]
            prompted = await self._ask(channel, start, fds)
            assert isinstance(prompted, c.Prompted)
            self._begin(prompted)
            await self._take_rounds(channel)

    def _begin(self, prompted: c.Prompted) -> None:
        self._prompt_tokens, context = len(prompted.prompt), self._bounds.context
        branch = self._last = self._branches[0] = Branch(prompted.prompt, self._text, self._bounds)
        branch.note(prompted.log, prompted.writes)
        if self._prompt_tokens > context:
            reason = f"its prompt has {self._prompt_tokens} tokens, and the context holds {context}"
            raise self._failure(branch, reason)
        if not branch.max_tokens:
            branch.finish("length")
        self._publish(branch, moved=True)

    async def _take_rounds(self, channel: Channel) -> None:
        changes, idle, program = [c.Change(0)], 0, self._program
        while changes := [change for change in changes if change.branch in self._branches]:
            self._last = self._branches[changes[0].branch]
            self._steps += len(changes)
            if self._steps > program.steps:
                reason = f"it took more than {program.steps:,} steps (--controller-steps)"
                raise self._failure(self._last, reason)
            if idle > program.idle_steps:
                reason = (
                    f"it did nothing for {program.idle_steps:,} steps (--controller-idle-steps)"
                )
                raise self._failure(self._last, reason)
            await self._read.wait()
            decided = await self._ask(channel, c.Round(changes))
            assert isinstance(decided, c.Decided)
            changes = await self._obey(decided.outcomes)
            busy = any(change != c.Change(change.branch) for change in changes)
            idle = 0 if busy else idle + 1

    async def _obey(self, outcomes: list[c.Outcome]) -> list[c.Change]:
        """Every draw is allowed before any is awaited, so that one forward pass serves them all."""
        choices: list[c.Choice] = []
        for outcome in outcomes:
            branch = self._branches[outcome.branch]
            for choice in outcome.choices[1:]:
                self._branches[choice.branch] = branch.fork(choice.branch)
                self._publish(self._branches[choice.branch], moved=True)
            branch.note(outcome.log, outcome.writes)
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
                    self._lanes.place(branch)
                if choice.mask:
                    self._lanes.allow(branch, choice.mask)
            for choice in choices:
                branch = self._branches[choice.branch]
                drawn = await self._lanes.drawn(branch) if choice.mask else None
                change, spliced = branch.apply(choice, drawn)
                changes.append(change)
                self._publish(branch, moved=spliced)
                if spliced:
                    self._steps += len(change.tokens)
                    if len(change.tokens) > _LONG_SPLICE_TOKENS:
                        await asyncio.sleep(0)
        except Misstep as misstep:
            raise self._failure(branch, str(misstep)) from None
        return changes

    async def _ask(self, channel: Channel, order: c.Order, fds: Sequence[int] = ()) -> c.Report:
        report = await channel.ask(order, fds)
        while isinstance(report, c.Tokenize):
            task = EncodeFragment(report.text)
            encoded = await self._model.text.perform(task, self._program.priority, Encoded)
            report = await channel.ask(c.Tokenized(encoded.tokens))
        if isinstance(report, c.Failure):
            branch = self._branches[report.branch]
            branch.note(report.log)
            raise self._failure(branch, report.reason)
        return report

    def _publish(self, branch: Branch, *, moved: bool = False) -> None:
        if branch.finish_reason:
            del self._branches[branch.number]
            self._lanes.finish(branch.number)
        elif moved:
            self._lanes.place(branch)
        if chunk := branch.take():
            self._outbox.send(chunk)

    def _stop_branches(self) -> None:
        """In a replay, the client already has more than they do."""
        for branch in [] if self._outbox.replaying else list(self._branches.values()):
            branch.finish("cancelled")
            self._publish(branch)

    def _failure(self, branch: Branch, reason: str) -> ControllerFailed:
        if not self._outbox.replaying:
            self._publish(branch)
        where = f" in branch {branch.number}" if branch.number else ""
        log = f"\nThe end of its log:\n{branch.log.rstrip()}" if branch.log.strip() else ""
        return ControllerFailed(f"the controller failed{where}: {reason}{log}")
