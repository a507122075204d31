"""The daemon queues tasks for a text process by priority, limits their time, and restarts it."""

import asyncio
import itertools
from typing import TypeVar

from laneway_abi.errors import Error, InvalidRequest, Unavailable, error_for
from laneway_abi.protocol.frames import Fields, typed_reader
from laneway_abi.protocol.options import PRIORITIES, Priority
from laneway_daemon.child import TEXT_PROCESS, Child, ChildCommand
from laneway_daemon.restarts import TASK_ATTEMPTS, ChildDied, RestartLoop
from laneway_daemon.text.messages import (
    BuiltGrammar,
    Decoded,
    Encoded,
    EncodedInputs,
    Outcome,
    Refusal,
    Setup,
    Task,
    TextInfo,
)

_read_outcome = typed_reader(Outcome)
_SETUP_TIMEOUT_S = 120.0

T = TypeVar("T", Encoded, EncodedInputs, Decoded, BuiltGrammar)
_Done = asyncio.Future[Outcome | Exception]


class TextProcess:
    """This is the daemon's handle on one text process, which it sends one task at a time.

    It queues tasks by priority, kills the process if one takes over `timeout_s`, and restarts it
    when it dies. `TextService` has three for each model.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._queue: asyncio.PriorityQueue[tuple[int, int, Task, _Done]] = asyncio.PriorityQueue()
        self._arrivals = itertools.count()
        self._setup = Setup()
        self._fds: list[int] = []
        self._command = ChildCommand(TEXT_PROCESS)
        self._fingerprint: str | None = None
        self._answer: asyncio.Future[Outcome | None] | None = None
        self._child: Child | None = None

    def spawn(self) -> Child:
        """Return the child process, after starting one if there is none.

        This may be called before `start`, so that the child's imports overlap other work.
        """
        self._child = self._child or Child(
            self._command, self._on_frame, lambda: self._resolve(None)
        )
        return self._child

    async def start(self, command: ChildCommand, setup: Setup, fds: list[int]) -> TextInfo:
        """Start the process, have it load the tokenizer and template, and return its `TextInfo`."""
        if command.arguments:  # one that was spawned ahead has confined itself without those files
            await self.stop()
        self._command, self._setup, self._fds = command, setup, fds
        info = await self._perform_with_restarts(setup)
        assert isinstance(info, TextInfo)
        self._fingerprint = info.fingerprint
        return info

    def start_on_demand(self, like: "TextProcess") -> None:
        """Prepare to load the same model as `like`, but start no process until the first task."""
        self._setup, self._fds, self._fingerprint = like._setup, like._fds, like._fingerprint
        self._command = like._command

    async def perform(self, task: Task, priority: Priority, kind: type[T]) -> T:
        """Queue a task by priority, and return its result, of type `kind`, or raise its error."""
        done: _Done = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((PRIORITIES.index(priority), next(self._arrivals), task, done))
        if isinstance(outcome := await done, Exception):
            raise outcome
        assert isinstance(outcome, kind)
        return outcome

    async def run(self) -> None:
        """Perform the queued tasks, highest priority first, until cancelled."""
        while True:
            _, _, task, done = await self._queue.get()
            if done.cancelled():
                continue
            try:
                outcome: Outcome | Exception = await self._perform_with_restarts(task)
            except Exception as error:  # of any kind, or the tasks behind it would wait for ever
                outcome = error
            if not done.cancelled():
                done.set_result(outcome)

    async def stop(self) -> None:
        """Kill the child, if there is one, and wait for it to end."""
        if child := self._child:
            self._child = None
            child.kill()
            await child.reap()

    async def _perform_with_restarts(self, task: Task | Setup) -> Outcome:
        """Send the process a task and return its result, retrying in a new process if it dies.

        Raise Unavailable after `TASK_ATTEMPTS` deaths.
        """

        async def once() -> Outcome:
            """Start the process if there is none, and give it the task."""
            if not self._child and not isinstance(task, Setup):
                await self._restart()
            return await self._send_and_wait(task)

        try:
            return await RestartLoop("the text process", attempts=TASK_ATTEMPTS).run(once)
        except ChildDied as death:
            raise Unavailable(f"the text process keeps failing: it {death}") from None

    async def _restart(self) -> None:
        """Start and set up a new process, and raise Unavailable if its tokenizer has changed."""
        try:
            info = await self._send_and_wait(self._setup)
            if not isinstance(info, TextInfo) or info.fingerprint != self._fingerprint:
                raise Unavailable("the model's tokenizer has changed on disk; restart the daemon")
        except Error:
            await self.stop()
            raise

    async def _send_and_wait(self, task: Task | Setup) -> Outcome:
        """Send the process one task and return its result, or raise the error that it reports.

        Raise ChildDied if it dies. If it times out, kill it and raise InvalidRequest.
        """
        child = self.spawn()
        timeout_s = _SETUP_TIMEOUT_S if isinstance(task, Setup) else self._timeout_s
        self._answer = asyncio.get_running_loop().create_future()
        child.link.send(task, self._fds if isinstance(task, Setup) else ())
        try:
            outcome = None if child.link.closed else await asyncio.wait_for(self._answer, timeout_s)
        except TimeoutError:
            await self.stop()
            raise InvalidRequest(
                f"the chat template, tokenizer or grammar did not finish within {timeout_s:g} s "
                "(--template-timeout)"
            ) from None
        if outcome is None:
            self._child = None
            raise ChildDied(await child.reap())
        if isinstance(outcome, Refusal):
            raise error_for(outcome.code, outcome.message, outcome.field)
        return outcome

    def _on_frame(self, fields: Fields) -> None:
        """Decode a message from the process, and hand it to the waiting `_send_and_wait`."""
        self._resolve(_read_outcome(fields))

    def _resolve(self, outcome: Outcome | None) -> None:
        """Wake the waiting `_send_and_wait` with a result, or with None if the process has died."""
        if self._answer and not self._answer.done():
            self._answer.set_result(outcome)
