"""Sends a controlled request's chunks, but for those that the client had before a replay."""

import asyncio
import zlib

import msgspec

from laneway_abi.errors import Unavailable
from laneway_abi.protocol.answers import Chunk
from laneway_daemon.backend import Sink

_SUM_BITS = 32
# Quick steps' chunks go out together, since the client would otherwise wake while the guest works,
# and both take cores from the forward pass.
_GATHER_S = 0.025


class Outbox:
    """A chunk's mark is how many there have been, and under that a checksum of them all."""

    def __init__(self, request_id: int, sink: Sink, delivered: int) -> None:
        self.request_id, self._sink, self._delivered = request_id, sink, delivered
        self._loop = asyncio.get_running_loop()
        self._gathered: list[Chunk] = []
        self._flushed_s = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.rewind()

    @property
    def replaying(self) -> bool:
        return self._count < self._delivered >> _SUM_BITS

    def rewind(self) -> None:
        self.tokens = self._count = self._sum = 0

    def send(self, chunk: Chunk) -> None:
        assert chunk.steering
        had = self.replaying
        self.tokens += len(chunk.tokens)
        self._count, self._sum = (
            self._count + 1,
            zlib.crc32(msgspec.msgpack.encode(chunk), self._sum),
        )
        mark = self._count << _SUM_BITS | self._sum
        if not had:
            chunk.id, chunk.steering.mark, self._delivered = self.request_id, mark, mark
            self._gathered.append(chunk)
            if self._loop.time() - self._flushed_s >= _GATHER_S:
                self.flush()
            elif not self._timer:
                self._timer = self._loop.call_later(_GATHER_S * 1.5, self.flush)
        elif not self.replaying and mark != self._delivered:
            raise diverged()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        chunks, self._gathered, self._timer = self._gathered, [], None
        self._flushed_s = self._loop.time()
        for chunk in chunks:
            self._sink(chunk)


def diverged() -> Unavailable:
    return Unavailable(
        "the request was replayed after a process died, and went another way (a controller that "
        "reads the clock, or a GGUF model, may); send it again"
    )
