"""A Wire on the event loop. uvloop's own transports cannot carry descriptors."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Struct

from laneway_abi.protocol.frames import Fields, FrameError, encode
from laneway_abi.protocol.wire import Wire

log = logging.getLogger(__name__)

_CONGESTED_BYTES = 2**16  # beyond what the kernel has taken


class Link:
    """Whatever goes wrong in handling a frame costs this link and nothing else.

    With `on_congestion`, it also stops reading while the peer is not reading.
    """

    def __init__(
        self,
        wire: Wire,
        on_frame: Callable[[Fields], None],
        on_close: Callable[[], None],
        *,
        on_garbage: Callable[[FrameError], None] = lambda error: log.error("%s", error),
        on_congestion: Callable[[bool], None] | None = None,
    ) -> None:
        self.closed = False
        self.congested = False
        self._wire = wire
        self._on_frame, self._on_close = on_frame, on_close
        self._on_garbage, self._on_congestion = on_garbage, on_congestion
        self._loop = asyncio.get_running_loop()
        self._fd = wire.socket.fileno()
        self._flush_due = False
        self._awaiting_room = False
        wire.socket.setblocking(False)
        self._loop.add_reader(self._fd, self._read)

    def send(self, message: Struct, fds: Sequence[int] = ()) -> None:
        """What is sent in one turn of the loop goes out in one write."""
        if self.closed:
            return
        self._wire.queue(encode(message), fds)
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self.flush)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with suppress(OSError):
            self._wire.flush()
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self._wire.close()
        self._on_close()

    def _read(self) -> None:
        try:
            for fields in self._wire.receive():
                if self.closed:
                    break
                self._on_frame(fields)
            return
        except (EOFError, ConnectionError):
            pass
        except FrameError as error:
            self._on_garbage(error)
        except Exception:
            log.exception("closing a connection after an internal error")
        self.close()

    def flush(self) -> None:
        """Now, and not at the end of this turn of the loop."""
        self._flush_due = False
        if self.closed:
            return
        try:
            self._wire.flush()
        except OSError:
            self.close()
            return
        unsent = self._wire.unsent_bytes
        if self._awaiting_room != bool(unsent):
            self._awaiting_room = bool(unsent)
            if unsent:
                self._loop.add_writer(self._fd, self.flush)
            else:
                self._loop.remove_writer(self._fd)
        congested = unsent > (0 if self.congested else _CONGESTED_BYTES)
        if self._on_congestion and congested != self.congested:
            self.congested = congested
            if congested:
                self._loop.remove_reader(self._fd)
            else:
                self._loop.add_reader(self._fd, self._read)
            self._on_congestion(congested)
