"""A client finds a daemon's socket, connects to it and shakes hands."""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from laneway_abi.defaults import sockets_to_try
from laneway_abi.errors import Unavailable, error_for
from laneway_abi.protocol.answers import Goodbye, Welcome
from laneway_abi.protocol.frames import FrameError
from laneway_abi.protocol.requests import Hello
from laneway_abi.protocol.wire import Wire
from laneway_abi.versions import SOCKET_PROTOCOL

SocketPath = str | os.PathLike[str] | None

_HANDSHAKE_TIMEOUT_S = 10.0
_FIRST_RETRY_S = 0.01
_LONGEST_RETRY_S = 0.1


class NoDaemon(Unavailable):
    """No daemon is listening at any socket that was tried, so the caller may start one."""


def socket_paths(path: SocketPath) -> list[Path]:
    """Return the socket paths to try: `path` if it is given, or else `sockets_to_try()`.

    The paths are absolute, so that a reconnection finds the same one after a change of directory.
    """
    named = [path] if path else sockets_to_try()
    return [Path(os.path.expanduser(each)).absolute() for each in named]  # noqa: PTH111


def dial(
    paths: list[Path], timeout_s: float, give_up: threading.Event
) -> tuple[Path, Wire, Welcome]:
    """Connect to the first path where a daemon answers, and return the path, `Wire` and `Welcome`.

    All the paths are tried again until `timeout_s` has passed or `give_up` is set. It then raises
    `NoDaemon` if nothing listens at any, and `Unavailable` for any other failure.
    """
    deadline, pause_s = time.monotonic() + timeout_s, _FIRST_RETRY_S
    while True:
        failures: list[tuple[Path, Exception]] = []
        for path in paths:
            try:
                return path, *_shake_hands(path)
            except (OSError, FrameError, msgspec.ValidationError) as error:
                failures.append((path, error))
        if time.monotonic() + pause_s > deadline or give_up.wait(pause_s):
            break
        pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
    for path, failure in failures:
        if not isinstance(failure, FileNotFoundError | ConnectionRefusedError):
            raise Unavailable(f"cannot talk to a Laneway daemon at {path}: {failure}")
    raise NoDaemon(
        f"no daemon is listening at {' or '.join(map(str, paths))}; start one with `laneway serve`"
    )


def _shake_hands(path: Path) -> tuple[Wire, Welcome]:
    """Connect to one socket, send `Hello`, and return a non-blocking `Wire` and the `Welcome`.

    If the daemon answers `Goodbye`, its error is raised.
    """
    wire = Wire(socket.socket(socket.AF_UNIX))
    try:
        wire.socket.settimeout(_HANDSHAKE_TIMEOUT_S)
        wire.socket.connect(str(path))
        with suppress(BrokenPipeError):  # it may have said why it closed
            wire.send(Hello(SOCKET_PROTOCOL))
        if (fields := next(iter(wire), None)) is None:
            raise ConnectionRefusedError
        greeting = msgspec.convert(fields, Welcome | Goodbye)
        if isinstance(greeting, Goodbye):
            raise error_for(greeting.code, greeting.message)
    except BaseException:
        wire.close()
        raise
    wire.socket.setblocking(False)
    return wire, greeting
