"""A watchdog notices a process that owes an answer and has gone silent."""

import asyncio
from collections.abc import Callable


class Watchdog:
    """This detects a hung worker or controller process, and then calls `on_silence`.

    A process is hung if `owed()` is true `timeout_s` seconds after the last call of `asked` or
    `heard`. The timer lapses while `owed()` is false, and `asked` starts it again.
    """

    def __init__(
        self, timeout_s: float, owed: Callable[[], bool], on_silence: Callable[[], None]
    ) -> None:
        self._timeout_s, self._owed, self._on_silence = timeout_s, owed, on_silence
        self._loop = asyncio.get_running_loop()
        self._since_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def asked(self) -> None:
        """Start or restart the timeout, since the process has just been asked for an answer."""
        self.heard()
        self._timer = self._timer or self._loop.call_later(self._timeout_s, self._check)

    def heard(self) -> None:
        """Put off the deadline by a full timeout from now, since the process has sent something."""
        self._since_s = self._loop.time()

    def stop(self) -> None:
        """Cancel the timer, so that `on_silence` is not called. Do not use the watchdog again."""
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        """Call `on_silence` if the process's answer is overdue, or set a timer for when it will be.

        Do nothing if no answer is awaited.
        """
        self._timer = None
        if not self._owed():
            return
        if (left_s := self._since_s + self._timeout_s - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left_s, self._check)
        else:
            self._on_silence()
