"""The daemon gets a process from the spawner for each task, and talks to it over a channel.

A task compiles a module, builds a token trie, or runs one request's guests.
"""

import asyncio
import fcntl
import logging
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing

from laneway_abi.errors import ControllerFailed
from laneway_abi.processes.controllers import (
    REPORT_LIMIT_BYTES,
    BuildTrie,
    Compile,
    Failure,
    Order,
    Report,
    Spawn,
)
from laneway_abi.protocol.frames import typed_reader
from laneway_abi.protocol.wire import Wire
from laneway_abi.versions import WORKER_PROTOCOL
from laneway_daemon.child import Child, ChildCommand
from laneway_daemon.link import Link
from laneway_daemon.restarts import TASK_ATTEMPTS, ChildDied, RestartLoop
from laneway_daemon.watchdog import Watchdog

log = logging.getLogger(__name__)

_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK
_read_report = typed_reader(Report)


class MemoryFile:
    """This is a memfd that holds a compiled controller or a token trie, to share with processes.

    `Spawner.build_file` has it written and seals it. It is closed when it is garbage collected.
    """

    def __init__(self) -> None:
        self.fd = os.memfd_create("laneway", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd)

    def seal(self) -> None:
        """Forbid any further change to the file, by any process."""
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, _SEALS)


class TaskChannel:
    """This is the daemon's socket to a process that compiles, prepares or runs a controller.

    `Spawner.open` makes it, and `ask` exchanges one message at a time. Closing it ends the
    process's work, and `on_hang` is called if an answer takes over `timeout_s`.
    """

    def __init__(self, sock: socket.socket, timeout_s: float, on_hang: Callable[[], None]) -> None:
        self._on_hang = on_hang
        self._loop = asyncio.get_running_loop()
        self._answer: asyncio.Future[Report | None] = self._loop.create_future()
        self._watchdog = Watchdog(timeout_s, lambda: not self._answer.done(), self._give_up)
        self._link = Link(
            Wire(sock, limit_bytes=REPORT_LIMIT_BYTES, accept_fds=False),
            lambda fields: self._set_answer(_read_report(fields)),
            lambda: self._set_answer(None),
        )

    async def ask(self, order: Order, fds: Sequence[int] = ()) -> Report:
        """Send the process a message and return its answer. Raise ChildDied if it dies or hangs."""
        self._answer = self._loop.create_future()
        self._link.send(order, fds)
        self._link.flush()  # the guest can start while the daemon does the rest
        self._watchdog.asked()
        if self._link.closed or not (report := await self._answer):
            raise ChildDied("ended before it answered")
        return report

    def close(self) -> None:
        """Stop watching for a hang, and close the socket."""
        self._watchdog.stop()
        self._link.close()

    def _give_up(self) -> None:
        """Log that the process has hung, call `on_hang` to have it killed, and close the socket."""
        log.warning("a controller's process stopped answering")
        self._on_hang()
        self.close()

    def _set_answer(self, report: Report | None) -> None:
        """Wake the waiting `ask` with the process's answer, or None if the socket has closed."""
        if not self._answer.done():
            self._answer.set_result(report)


class Spawner:
    """This is the daemon's handle on the child process that forks all controller processes.

    Each fork compiles a module, builds a token trie or runs one request's controller. The child
    starts on first use, and killing it kills every fork.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._child: Child | None = None
        self._reaping: set[asyncio.Task[str]] = set()

    def open(self) -> TaskChannel:
        """Fork a new controller process, starting the spawner if needed, and return its channel."""
        child = self._child = self._child or Child(
            ChildCommand("laneway_engine.controllers"), lambda fields: None, self._reap
        )
        ours, theirs = socket.socketpair()
        with theirs:
            child.link.send(Spawn(WORKER_PROTOCOL), [theirs.fileno()])
        return TaskChannel(ours, self._timeout_s, child.kill)

    async def build_file(self, order: Compile | BuildTrie) -> MemoryFile:
        """Have a new process compile a module or build a token trie, and return the sealed file.

        Raise ControllerFailed if the process reports a failure, or dies `TASK_ATTEMPTS` times.
        """

        async def once() -> MemoryFile:
            """Run the task in one new process, and return its sealed file."""
            file = MemoryFile()
            with closing(self.open()) as channel:
                report = await channel.ask(order, [file.fd])
            if isinstance(report, Failure):
                raise ControllerFailed(report.reason)
            file.seal()
            return file

        try:
            return await RestartLoop("a controller's process", attempts=TASK_ATTEMPTS).run(once)
        except ChildDied:
            raise ControllerFailed(
                "the process that prepares it keeps dying; see the daemon's log"
            ) from None

    async def stop(self) -> None:
        """Kill the spawner process, and with it all its forks, and wait until it has exited."""
        if self._child:
            self._child.kill()
        await asyncio.gather(*self._reaping)

    def _reap(self) -> None:
        """Forget a spawner whose link has closed, and collect its exit in the background."""
        if child := self._child:
            self._child = None
            self._reaping.add(task := asyncio.create_task(child.reap()))
            task.add_done_callback(self._reaping.discard)
