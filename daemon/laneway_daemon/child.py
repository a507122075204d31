"""A child process that the daemon talks to over a socket pair."""

import asyncio
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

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
_early: dict[str, _Started] = {}


def start_early(module: str) -> None:
    """For the next Child of that module with no arguments, whose imports then overlap our own."""
    with suppress(ChildDied):  # that Child will try again, and say why
        _early[module] = _start(module, [], {})


def _start(module: str, arguments: list[str], defaults: Mapping[str, str]) -> _Started:
    environment = child_environment() if UNCONFINED in arguments else confined_environment()
    try:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            process = subprocess.Popen(
                module_command(module, str(theirs.fileno()), *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**defaults, **environment},
                start_new_session=True,
            )
            on_failure.pop_all()
    except OSError as error:
        raise ChildDied(f"could not be started: {error}") from None
    return process, ours


class Child:
    """It confines itself. In a session of its own, so that a Ctrl-C reaches only the daemon."""

    def __init__(
        self,
        module: str,
        arguments: list[str],
        on_frame: Callable[[Fields], None],
        on_close: Callable[[], None],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        early = None if arguments else _early.pop(module, None)
        self._process, ours = early or _start(module, arguments, environment or {})
        self.pid = self._process.pid
        self.link = Link(Wire(ours, accept_fds=False), on_frame, on_close)

    def kill(self) -> None:
        self._process.kill()
        self.link.close()

    async def reap(self) -> str:
        """Ends it if it has not ended, and says how it ended."""
        self.link.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _EXIT_GRACE_S)
        finally:
            self._process.kill()
        return describe_exit(await asyncio.to_thread(self._process.wait))
