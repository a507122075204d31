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
    """This sends the streamed output of a controller's request to its client, in batches.

    When the request is rerun after a crash, it skips the chunks that the client has. To that end
    each chunk carries a mark: a count and checksum of all so far. `delivered` is the client's last
    mark, or 0.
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
        """Reset the chunk count, token count and checksum, to rerun the request from its start."""
        self.tokens = self._count = self._sum = 0

    def send(self, chunk: Chunk) -> None:
        """Send a chunk now or with the next batch, unless the client has it from an earlier run.

        The chunk is stamped with a running count and checksum. Raise Unavailable if a rerun catches
        up with the client and its checksum differs.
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
    """Return the `Unavailable` for a request whose rerun after a crash gave different output."""
    return Unavailable(
        "the request was replayed after a process died, and went another way (a controller that "
        "reads the clock, or a GGUF model, may); send it again"
    )
