"""One conversation's turns run one at a time and in order, even across the daemon's death.

After a restart, clients reconnect in any order. If a turn that was only waiting went first, it
would change the history under a reply that is half delivered. So a running turn leaves a marker
file, and the next daemon keeps the conversation for that turn for a short while.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

RESUME_GRACE_S = 5.0  # from the daemon's start; a client tries to reconnect ten times a second
_MARKERS = "running-turns-v1"  # a file is named by a hash of its conversation, and holds a turn id


@dataclass
class _TurnQueue:
    """A turn queue holds the lock for which one conversation's turns wait."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    reserved_for: bytes | None = None  # the lock is held for this interrupted turn

    def end_reservation(self) -> None:
        """Let the waiting turns go on, if the interrupted one has not come back."""
        if self.reserved_for is not None:
            self.reserved_for = None
            self.lock.release()


class TurnOrder:
    """The turn order gives each conversation to one turn at a time.

    Turns go by arrival, but one that the last daemon's death interrupted goes first.
    """

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / _MARKERS
        self._grace_ends_s = time.monotonic() + RESUME_GRACE_S
        self._queues: WeakValueDictionary[Path, _TurnQueue] = WeakValueDictionary()
        self._closed = False

    def close(self) -> None:
        """Leave the markers of the turns that still run, since they resume on the next daemon."""
        self._closed = True

    @asynccontextmanager
    async def hold(self, owner: str, conversation: str, turn_id: str) -> AsyncIterator[None]:
        """Wait for the turns ahead of this one, and keep the later ones waiting until it ends."""
        marker = self._folder / hashlib.sha256(f"{owner} {conversation}".encode()).hexdigest()
        queue = self._queues.get(marker) or await self._new_queue(marker)
        if queue.reserved_for == turn_id.encode():
            queue.reserved_for = None
        else:
            await queue.lock.acquire()
        try:
            with suppress(OSError):  # the store, on the same disk, will say what is wrong
                for folder in (self._folder.parent, self._folder):
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                marker.write_bytes(turn_id.encode())
            yield
        finally:
            if not self._closed:
                with suppress(OSError):
                    marker.unlink()
            queue.lock.release()

    async def _new_queue(self, marker: Path) -> _TurnQueue:
        """Start a conversation's queue, reserved for the turn that the last daemon was running."""
        queue = self._queues[marker] = _TurnQueue()
        if (left_s := self._grace_ends_s - time.monotonic()) > 0:
            with suppress(OSError):  # usually there is no marker
                queue.reserved_for = marker.read_bytes()
                await queue.lock.acquire()
                asyncio.get_running_loop().call_later(left_s, queue.end_reservation)
        return queue
