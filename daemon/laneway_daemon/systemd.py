"""The daemon's side of systemd's protocols: inherited listeners, readiness and the watchdog."""

import asyncio
import logging
import os
import socket

log = logging.getLogger(__name__)

_FIRST_LISTEN_FD = 3
_EXTEND_EVERY_S = 5


def inherited_listeners() -> list[socket.socket]:
    """The variables are taken out of the environment, since they are not for children."""
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "0")
    if pid != str(os.getpid()):
        return []
    listeners = [socket.socket(fileno=_FIRST_LISTEN_FD + index) for index in range(int(count))]
    for listener in listeners:
        listener.set_inheritable(False)
    return listeners


class Notifier:
    """Without a service manager it does nothing, and sets no timer."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_s = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6 * watched
        self._timer: asyncio.TimerHandle | None = None

    def loading(self) -> None:
        """A first start downloads and packs, which no fixed timeout suits."""
        self._send("STATUS=loading the model")
        self._repeat(f"EXTEND_TIMEOUT_USEC={6 * _EXTEND_EVERY_S * 10**6}", _EXTEND_EVERY_S)

    def ready(self) -> None:
        """The watchdog is fed from the event loop, so it shows that the loop turns."""
        self._send("READY=1\nSTATUS=serving")
        self._repeat("WATCHDOG=1", self._watchdog_s / 3)

    def stopping(self, within_s: float) -> None:
        within_us = int((within_s + _EXTEND_EVERY_S) * 1e6)
        self._send(f"STOPPING=1\nSTATUS=draining\nEXTEND_TIMEOUT_USEC={within_us}")

    def _repeat(self, message: str, every_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self._address and every_s:
            self._send(message)
            self._timer = asyncio.get_running_loop().call_later(
                every_s, self._repeat, message, every_s
            )

    def _send(self, message: str) -> None:
        if self._address:
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                    manager.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
            except OSError as error:
                log.warning("cannot notify the service manager: %s", error)
