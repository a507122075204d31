"""The daemon takes listeners from systemd, tells it of readiness, and feeds its watchdog."""

import asyncio
import logging
import os
import socket

log = logging.getLogger(__name__)

_FIRST_LISTEN_FD = 3
_EXTEND_EVERY_S = 5


def inherited_listeners() -> list[socket.socket]:
    """Return the listening sockets that systemd's socket activation passed in, if any.

    `LISTEN_PID` and `LISTEN_FDS` are removed from the environment, so children do not see them.
    """
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "0")
    if pid != str(os.getpid()):
        return []
    listeners = [socket.socket(fileno=_FIRST_LISTEN_FD + index) for index in range(int(count))]
    for listener in listeners:
        listener.set_inheritable(False)
    return listeners


class Notifier:
    """This tells systemd, over `NOTIFY_SOCKET`, that the daemon is loading, ready or stopping.

    It also sends systemd's watchdog pings. Without that variable it does nothing.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_s = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6 * watched
        self._timer: asyncio.TimerHandle | None = None

    def loading(self) -> None:
        """Tell systemd that the model is loading, and keep extending its start timeout.

        A first start downloads and converts the model, which no fixed timeout suits.
        """
        self._send("STATUS=loading the model")
        self._repeat(f"EXTEND_TIMEOUT_USEC={6 * _EXTEND_EVERY_S * 10**6}", _EXTEND_EVERY_S)

    def ready(self) -> None:
        """Send systemd `READY=1`, and start sending `WATCHDOG=1` at intervals if it wants that.

        The pings come from the event loop, so they show that the loop still runs.
        """
        self._send("READY=1\nSTATUS=serving")
        self._repeat("WATCHDOG=1", self._watchdog_s / 3)

    def stopping(self, within_s: float) -> None:
        """Send systemd `STOPPING=1`, and ask for `within_s` seconds and a margin to drain in."""
        within_us = int((within_s + _EXTEND_EVERY_S) * 1e6)
        self._send(f"STOPPING=1\nSTATUS=draining\nEXTEND_TIMEOUT_USEC={within_us}")

    def _repeat(self, message: str, every_s: float) -> None:
        """Send systemd a message now and every `every_s` seconds, replacing the repeating one.

        If `every_s` is 0, only stop the earlier message.
        """
        if self._timer:
            self._timer.cancel()
        if self._address and every_s:
            self._send(message)
            self._timer = asyncio.get_running_loop().call_later(
                every_s, self._repeat, message, every_s
            )

    def _send(self, message: str) -> None:
        """Send one message to the service manager, if there is one. A failure is only logged."""
        if self._address:
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                    manager.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
            except OSError as error:
                log.warning("cannot notify the service manager: %s", error)
