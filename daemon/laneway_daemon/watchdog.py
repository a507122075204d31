"""A watchdog notices a process that owes an answer and has gone silent."""

import asyncio
from collections.abc import Callable


class Watchdog:
    """A watchdog calls `on_silence` when an answer is owed and nothing is heard for too long.

    Its timer lapses while nothing is owed, and is not set anew for each message.
    """

    def __init__(
        self, timeout_s: float, owed: Callable[[], bool], on_silence: Callable[[], None]
    ) -> None:
        self._timeout_s, self._owed, self._on_silence = timeout_s, owed, on_silence
        self._loop = asyncio.get_running_loop()
        self._since_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def asked(self) -> None:
        """Start timing the silence, since the process has been asked for an answer."""
        self.heard()
        self._timer = self._timer or self._loop.call_later(self._timeout_s, self._check)

    def heard(self) -> None:
        """Restart the count of silent time, since the process has sent something."""
        self._since_s = self._loop.time()

    def stop(self) -> None:
        """Cancel the timer for good."""
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        """Call `on_silence` if an owed answer is overdue, or check again when it would be."""
        self._timer = None
        if not self._owed():
            return
        if (left_s := self._since_s + self._timeout_s - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left_s, self._check)
        else:
            self._on_silence()
