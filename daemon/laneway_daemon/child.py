"""The daemon talks to each of its child processes over a socket pair."""

import asyncio
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from laneway_abi.processes.children import (
    UNCONFINED,
    child_environment,
    confined_environment,
    describe_exit,
    module_command,
)
from laneway_abi.protocol.frames import Fields
from laneway_abi.protocol.wire import Wire
from laneway_daemon.link import Link
from laneway_daemon.restarts import ChildDied

WORKER, TEXT_PROCESS = "laneway_engine.worker", "laneway_daemon.text"
_EXIT_GRACE_S = 0.2

_Started = tuple["subprocess.Popen[bytes]", socket.socket]


@dataclass(frozen=True)
class ChildCommand:
    """This tells `Child` how to start a process: its Python module, arguments and environment.

    The process also inherits the file descriptors in `inherited_fds`.
    """

    module: str
    arguments: Sequence[str] = ()
    inherited_fds: Sequence[int] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # the daemon's own overrides it


_started_early: dict[str, _Started] = {}


def start_early(module: str) -> None:
    """Start a child process for `module` now, so that its imports overlap the daemon's own.

    The next `Child` of that module that has no arguments takes the process over. A failure to start
    is ignored here.
    """
    with suppress(ChildDied):  # that Child will try again, and say why
        _started_early[module] = _start_process(ChildCommand(module))


def _start_process(command: ChildCommand) -> _Started:
    """Start a child process, and return it with the daemon's end of its socket pair.

    Raise ChildDied if it cannot be started.
    """
    environment = child_environment() if UNCONFINED in command.arguments else confined_environment()
    try:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            process = subprocess.Popen(
                module_command(command.module, str(theirs.fileno()), *command.arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *command.inherited_fds],
                env={**command.environment, **environment},
                start_new_session=True,
            )
            on_failure.pop_all()
    except OSError as error:
        raise ChildDied(f"could not be started: {error}") from None
    return process, ours


class Child:
    """This starts a child process, such as a worker, and holds the `Link` for messaging it.

    Its messages go to `on_frame`, and `on_close` is called when the link closes. The process
    confines itself, and has a session of its own, so a Ctrl-C reaches only the daemon.
    """

    def __init__(
        self,
        command: ChildCommand,
        on_frame: Callable[[Fields], None],
        on_close: Callable[[], None],
    ) -> None:
        early = None if command.arguments else _started_early.pop(command.module, None)
        self._process, ours = early or _start_process(command)
        self.pid = self._process.pid
        self.link = Link(Wire(ours, accept_fds=False), on_frame, on_close)

    def kill(self) -> None:
        """Send the process SIGKILL, and close the link to it."""
        self._process.kill()
        self.link.close()

    async def reap(self) -> str:
        """Close the link, wait for the process to exit, and return a description of how it did.

        A process that is still running after `_EXIT_GRACE_S` seconds is killed.
        """
        self.link.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _EXIT_GRACE_S)
        finally:
            self._process.kill()
        return describe_exit(await asyncio.to_thread(self._process.wait))
