"""One conversation's turns run one at a time and in order, even across the daemon's death.

After a restart, clients reconnect in any order. If a turn that was only waiting went first, it
would change the history under a reply that is half delivered. So a running turn leaves its id
in a file, and the next daemon keeps the conversation for that turn for a short while.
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
    """This holds the lock that lets one conversation's turns run one at a time.

    After a restart, `TurnOrder` may hold the lock for the interrupted turn named in `reserved_for`.
    """

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    reserved_for: bytes | None = None  # the lock is held for this interrupted turn

    def end_reservation(self) -> None:
        """Let the waiting turns go on, if the interrupted one has not come back."""
        if self.reserved_for is not None:
            self.reserved_for = None
            self.lock.release()


class TurnOrder:
    """This is a lock for each conversation, which makes its turns run one at a time by arrival.

    A running turn leaves its id in a file. For `RESUME_GRACE_S` after a restart, the conversation
    is kept for the turn that was interrupted, so that it resumes before any other.
    """

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / _MARKERS
        self._grace_ends_s = time.monotonic() + RESUME_GRACE_S
        self._queues: WeakValueDictionary[Path, _TurnQueue] = WeakValueDictionary()
        self._closed = False

    def close(self) -> None:
        """Stop deleting the turns' files, so that the running turns go first on the next daemon."""
        self._closed = True

    @asynccontextmanager
    async def hold(self, owner: str, conversation: str, turn_id: str) -> AsyncIterator[None]:
        """Wait for a conversation's earlier turns, and lock it for this one in the `with` block.

        A file names the turn meanwhile, so that it goes first if the daemon restarts.
        """
        turn_file = self._folder / hashlib.sha256(f"{owner} {conversation}".encode()).hexdigest()
        queue = self._queues.get(turn_file) or await self._new_queue(turn_file)
        if queue.reserved_for == turn_id.encode():
            queue.reserved_for = None
        else:
            await queue.lock.acquire()
        try:
            with suppress(OSError):  # the store, on the same disk, will say what is wrong
                for folder in (self._folder.parent, self._folder):
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                turn_file.write_bytes(turn_id.encode())
            yield
        finally:
            if not self._closed:
                with suppress(OSError):
                    turn_file.unlink()
            queue.lock.release()

    async def _new_queue(self, turn_file: Path) -> _TurnQueue:
        """Create, register and return a conversation's `_TurnQueue`.

        If the previous daemon left an interrupted turn's id in `turn_file`, the queue is reserved
        for that turn until `RESUME_GRACE_S` after this daemon's start.
        """
        queue = self._queues[turn_file] = _TurnQueue()
        if (left_s := self._grace_ends_s - time.monotonic()) > 0:
            with suppress(OSError):  # usually there is no such file
                queue.reserved_for = turn_file.read_bytes()
                await queue.lock.acquire()
                asyncio.get_running_loop().call_later(left_s, queue.end_reservation)
        return queue
