"""Frames and file descriptors travel over a Unix stream socket, which may be blocking or not."""

import os
import socket
from array import array
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec import Struct

from laneway_abi.protocol.frames import TRUSTED_LIMIT_BYTES, Fields, FrameDecoder, encode

_READ_BYTES = 2**16
_MAX_FDS = 253  # the kernel's limit for one message


class Wire:
    """This wraps a Unix socket, to send and receive msgpack messages and file descriptors.

    It buffers both ways, so the socket may be blocking or not. A descriptor travels with its
    message's first byte, so `take_fd` has it by the time that the message is complete.
    """

    def __init__(
        self,
        sock: socket.socket,
        *,
        limit_bytes: int = TRUSTED_LIMIT_BYTES,
        accept_fds: bool = True,
    ) -> None:
        self.socket = sock
        self.unsent_bytes = 0
        self._decoder = FrameDecoder(limit_bytes)
        self._fd_space = socket.CMSG_SPACE(_MAX_FDS * array("i").itemsize) if accept_fds else 0
        self._received_fds: deque[int] = deque()
        self._outbox: deque[tuple[bytearray, list[int]]] = deque()

    def send(self, message: Struct, fds: Sequence[int] = ()) -> None:
        """Queue a message, and write as much as the socket will take."""
        self.queue(encode(message), fds)
        self.flush()

    def queue(self, frame: bytes, fds: Sequence[int] = ()) -> None:
        """Queue an encoded message for `flush`, with copies of `fds`, which the caller keeps."""
        if fds or not self._outbox:
            self._outbox.append((bytearray(), [os.dup(fd) for fd in fds]))
        self._outbox[-1][0].extend(frame)
        self.unsent_bytes += len(frame)

    def flush(self) -> None:
        """Write as much of the queued messages as the socket will take, and keep the rest."""
        while self._outbox:
            data, fds = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
            try:
                sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            self.unsent_bytes -= sent
            del data[:sent]
            while fds:
                os.close(fds.pop())
            if not data:
                self._outbox.popleft()

    def receive(self) -> Iterator[Fields]:
        """Read the socket once, and return an iterator of the complete messages, as dicts.

        It raises `EOFError` if the peer has closed the connection.
        """
        self._read()
        return iter(self._decoder)

    def receive_ready(self) -> Iterator[Fields]:
        """Return an iterator of all the messages that have come, as dicts, without ever waiting.

        It raises `EOFError` if the peer has closed the connection.
        """
        while self._read(socket.MSG_DONTWAIT):
            pass
        return iter(self._decoder)

    def __iter__(self) -> Iterator[Fields]:
        """Yield each message from a blocking socket as a dict, until the connection ends."""
        try:
            yield from self._decoder
            while True:
                yield from self.receive()
        except (EOFError, ConnectionError):
            return

    def take_fd(self) -> int:
        """Remove and return the oldest descriptor that was received. The caller closes it."""
        return self._received_fds.popleft()

    def close(self) -> None:
        """Close the socket and every descriptor that is still held, and drop what is unsent."""
        self.socket.close()
        for fd in [*self._received_fds, *(fd for _, fds in self._outbox for fd in fds)]:
            os.close(fd)
        self._received_fds.clear()
        self._outbox.clear()
        self.unsent_bytes = 0

    def _read(self, flags: int = 0) -> bool:
        """Read from the socket once into the buffers, and return False if nothing was ready.

        It raises `EOFError` if the peer has closed the connection.
        """
        try:
            data, extras, _, _ = self.socket.recvmsg(
                _READ_BYTES, self._fd_space, socket.MSG_CMSG_CLOEXEC | flags
            )
        except BlockingIOError:
            return False
        for _, _, rights in extras:
            self._received_fds.extend(array("i", rights))
        if not data:
            raise EOFError("the connection was closed")
        self._decoder.feed(data)
        return True
