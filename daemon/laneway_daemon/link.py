"""A link sends and receives a socket's frames on the event loop.

It exists because uvloop's own transports cannot carry descriptors.
"""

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
    """This exchanges framed messages with a client or child process over a non-blocking socket.

    Each message that arrives goes to `on_frame`, and an error there closes only this link. With
    `on_congestion`, the link also stops reading while the peer is not reading, and reports that.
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
        """Queue a message and any file descriptors for sending, or drop them if the link is closed.

        All that is queued in one pass of the event loop goes in one write.
        """
        if self.closed:
            return
        self._wire.queue(encode(message), fds)
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self.flush)

    def close(self) -> None:
        """Send what the socket will still take, close it, and call `on_close` once."""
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
        """Pass each received message to `on_frame`, and close the link at end of file or error."""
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
        """Write the queued messages now, leaving what does not fit until the socket has room.

        With `on_congestion`, stop reading once over `_CONGESTED_BYTES` are unsent, resume when none
        are, and report each change. A failed write closes the link.
        """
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
