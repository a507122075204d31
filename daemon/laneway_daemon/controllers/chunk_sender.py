"""A controlled request's chunks are sent once each, even if the request is replayed."""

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


class ChunkSender:
    """A chunk sender batches a request's chunks, and skips those that the client already has.

    Each chunk carries a mark, with the count of chunks so far in its high bits and a checksum of
    them all in its low bits. `delivered` is the last mark that the client received.
    """

    def __init__(self, request_id: int, sink: Sink, delivered: int) -> None:
        self.request_id, self._sink, self._delivered = request_id, sink, delivered
        self._loop = asyncio.get_running_loop()
        self._gathered: list[Chunk] = []
        self._flushed_s = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.rewind()

    @property
    def replaying(self) -> bool:
        """Return whether the request is still redoing chunks that the client already has."""
        return self._count < self._delivered >> _SUM_BITS

    def rewind(self) -> None:
        """Count chunks from zero again, as the request is replayed from its start."""
        self.tokens = self._count = self._sum = 0

    def send(self, chunk: Chunk) -> None:
        """Mark a chunk and queue it for the client, unless the client already has it.

        Raise if a replay has caught up and its chunks were not the same as before.
        """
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
            raise divergence_error()

    def flush(self) -> None:
        """Send all the queued chunks now."""
        if self._timer:
            self._timer.cancel()
        chunks, self._gathered, self._timer = self._gathered, [], None
        self._flushed_s = self._loop.time()
        for chunk in chunks:
            self._sink(chunk)


def divergence_error() -> Unavailable:
    """Return the error for a replay that did not repeat what the client had received."""
    return Unavailable(
        "the request was replayed after a process died, and went another way (a controller that "
        "reads the clock, or a GGUF model, may); send it again"
    )
