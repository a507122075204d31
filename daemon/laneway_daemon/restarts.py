"""One loop restarts every kind of child process that dies under its work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

log = logging.getLogger(__name__)

TASK_ATTEMPTS = 3  # so a task outlives a killed process, unless the task is what kills it
_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 10.0

T = TypeVar("T")


class ChildDied(Exception):
    """This is raised when a child process dies or cannot start, and `RestartLoop` then retries.

    The message says what happened, as in "exited with status 1".
    """


class RestartLoop:
    """This retries an async function each time that it raises `ChildDied`, with a backoff.

    The first retry is immediate. Each further death without a call of `note_progress` doubles the
    wait, up to `_LONGEST_BACKOFF_S`.
    """

    def __init__(self, child_name: str, *, attempts: int | None = None) -> None:
        """Give up after `attempts` deaths without progress, or never if that is None."""
        self.restarts = 0
        self._child_name, self._attempts = child_name, attempts
        self._deaths = 0  # since the last progress
        self._backoff_s = 0.0

    def note_progress(self) -> None:
        """Reset the count of deaths and the backoff, since the child has done useful work."""
        self._deaths, self._backoff_s = 0, 0.0

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Return the result of the first attempt that does not raise ChildDied.

        Each attempt starts its own child if there is none, and clears away one that has died. When
        the attempts run out, the last one's ChildDied is raised.
        """
        while True:
            try:
                return await attempt()
            except ChildDied as death:
                self._deaths += 1
                if self._deaths == self._attempts:
                    raise
                log.warning("%s %s; starting another", self._child_name, death)
            if self._backoff_s:
                await asyncio.sleep(self._backoff_s)
            self._backoff_s = min(2 * self._backoff_s or _FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)
            self.restarts += 1
