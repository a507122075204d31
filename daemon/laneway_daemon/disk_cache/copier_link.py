"""The daemon talks to a worker's copier over a socket of its own, so that no plan is needed."""

import asyncio
import socket
from collections import deque
from typing import Literal

import msgspec

from laneway_abi.processes.copies import Copied, Copy
from laneway_abi.protocol.frames import Fields
from laneway_abi.protocol.wire import Wire
from laneway_daemon.disk_cache.entries import Entry
from laneway_daemon.link import Link

_NOTHING = Copied(0, "", 0.0, 0.0)


class CopierLink:
    """This sends a copier its orders, which it answers in turn. A dead one copies nothing."""

    def __init__(self, end: socket.socket) -> None:
        self._answers: deque[asyncio.Future[Copied]] = deque()
        self._link = Link(Wire(end, accept_fds=False), self._on_frame, self._on_close)
        self.close = self._link.close

    async def copy(
        self, way: Literal["read", "write"], sequence: int, entries: list[Entry], fds: list[int]
    ) -> Copied:
        """Have as many of a sequence's entries read or written as there are open files."""
        if self._link.closed or not fds:
            return _NOTHING
        self._answers.append(answer := asyncio.Future[Copied]())
        self._link.send(Copy(way, sequence, [entry.piece for entry in entries[: len(fds)]]), fds)
        return await asyncio.shield(answer)

    def _on_frame(self, fields: Fields) -> None:
        """Deliver the answer to the oldest order."""
        self._answers.popleft().set_result(msgspec.convert(fields, Copied))

    def _on_close(self) -> None:
        """Answer the orders that the copier never will."""
        while self._answers:
            self._answers.popleft().set_result(_NOTHING)
