"""One connection and its thread, which reads for every stream and outlives a daemon's death."""

import os
import select
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from laneway._dial import SocketPath, candidates, dial
from laneway._replies import Delta, Pending, Reply
from laneway_abi.errors import Error, InvalidRequest, Unavailable, error_for
from laneway_abi.protocol.answers import AnyAnswer, Goodbye, Started
from laneway_abi.protocol.frames import Fields, body_bytes, encode, reader
from laneway_abi.protocol.requests import Cancel, ReleaseRows
from laneway_abi.protocol.wire import Wire

_read_answer = reader(AnyAnswer | Goodbye)

DEFAULT_RECONNECT_S = 30.0
_FRUITLESS_CONNECTIONS = 32  # in a row, before it seems that a request is what kills the daemon


class _Bell:
    """Wakes the thread."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)


def _run(bell: _Bell, find: "weakref.ref[Connection]") -> None:
    """It lets go of the connection while it waits, so that one which nobody holds is closed."""
    wire = None
    while (connection := find()) and (waiting := connection.prepare()):
        (poll, wire), connection = waiting, None
        if bell.fd in dict(poll.poll()):
            os.eventfd_read(bell.fd)
        if wire and (connection := find()):
            connection.pump(wire)
    if wire:
        wire.close()


class Connection:
    """No method blocks but the constructor, so the sync and the async client share it."""

    def __init__(self, path: SocketPath, wait_s: float, reconnect_s: float) -> None:
        self._closed = threading.Event()
        self._path, wire, welcome = dial(candidates(path), wait_s, self._closed)
        self._wire: Wire | None = wire
        self._frame_limit_bytes = welcome.frame_limit_bytes
        self._reconnect_s = reconnect_s
        self._fruitless = 0
        self._pid = os.getpid()
        self._pending: dict[int, Pending] = {}
        self._lock = threading.Lock()
        self._bell = _Bell()
        threading.Thread(
            target=_run, args=(self._bell, weakref.ref(self)), name="laneway", daemon=True
        ).start()
        weakref.finalize(self, self._bell.ring)

    def submit(self, pending: Pending) -> None:
        frame = encode(pending.request)
        if body_bytes(frame) > self._frame_limit_bytes:
            raise InvalidRequest(
                f"the request is {body_bytes(frame):,} bytes, and the limit is "
                f"{self._frame_limit_bytes:,}; shorten it"
            )
        if os.getpid() != self._pid:
            raise Unavailable(
                "a client cannot be used across a fork; connect again in this process"
            )
        with self._lock:
            if self._closed.is_set():
                raise Unavailable("this client is closed; connect again")
            self._pending[pending.request.id] = pending
            self._send(frame)

    def cancel(self, pending: Pending) -> None:
        with self._lock:
            if pending.outcome is None and not pending.cancelled:
                pending.cancelled = True
                if self._wire:
                    self._send(encode(Cancel(pending.request.id)))
                else:
                    self._abandon([pending], Unavailable("the request was cancelled"))

    def is_ready(
        self, pending: Pending, ready: Callable[[], object], wake: Callable[[], None]
    ) -> bool:
        """If it has neither ended nor become `ready`, `wake` is called when there is news of it."""
        with self._lock:
            if pending.outcome is not None or ready():
                return True
            pending.waiters.append(wake)
            return False

    def take(self, reply: Reply, *, with_logits: bool = True) -> Delta | None:
        """The oldest delta that has come and was not taken."""
        with self._lock:
            if not reply.unread:
                return None
            delta = reply.take(with_logits=with_logits)
            if reply.request.options.logits and reply.outcome is None:
                self._send(encode(ReleaseRows(reply.request.id, reply.tokens_read)))
            return delta

    def close(self) -> None:
        """The daemon stops this client's work when it sees the socket close."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._bell.ring()
            for pending in self._pending.values():
                pending.cancelled = True
            self._abandon(list(self._pending.values()), Unavailable("the client was closed"))
            if self._wire:
                with suppress(OSError):
                    self._wire.socket.shutdown(socket.SHUT_RDWR)

    def _send(self, frame: bytes) -> None:
        """What the socket does not take is left to the thread, as is a dead socket."""
        if self._wire:
            self._wire.queue(frame)
            with suppress(OSError):
                self._wire.flush()
        if not self._wire or self._wire.unsent_bytes:
            self._bell.ring()

    def _abandon(self, abandoned: list[Pending], error: Error) -> None:
        for pending in abandoned:
            pending.abandon(type(error)(str(error)))
            self._tell(pending)

    def _tell(self, pending: Pending) -> None:
        if pending.outcome is not None:
            del self._pending[pending.request.id]
        while pending.waiters:
            pending.waiters.pop()()

    def prepare(self) -> "tuple[select.poll, Wire | None] | None":
        """For the thread: what to wait on next. None once the connection is closed."""
        while self._pending and not self._wire and not self._closed.is_set():
            self._guarded(self._reconnect)
        if self._closed.is_set():
            self._disconnect(None)
            return None
        poll = select.poll()
        poll.register(self._bell.fd, select.POLLIN)
        if wire := self._wire:  # without one, the next request rings and reconnects
            poll.register(wire.socket, select.POLLIN | (select.POLLOUT if wire.unsent_bytes else 0))
        return poll, wire

    def pump(self, wire: Wire) -> None:
        """For the thread: takes what has come, and sends what it can."""

        def exchange() -> None:
            with self._lock:
                for fields in wire.receive():
                    self._accept(fields, wire)
                with suppress(ConnectionError):  # its last answers may still be there to read
                    wire.flush()

        self._guarded(exchange)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (EOFError, ConnectionError):
            self._disconnect(None)
        except Error as error:
            self._disconnect(error)
        except Exception as error:  # or every caller would wait for ever
            self._disconnect(Unavailable(f"the connection to the daemon failed: {error!r}"))

    def _accept(self, fields: Fields, wire: Wire) -> None:
        answer = _read_answer(fields)
        if isinstance(answer, Goodbye):
            raise error_for(answer.code, answer.message)
        if not isinstance(answer, Started):
            self._fruitless = 0
        if pending := self._pending.get(answer.id):
            pending.accept(answer, wire.take_fd)
            self._tell(pending)

    def _disconnect(self, error: Error | None) -> None:
        """With an error, every request fails. Without, those that are still wanted will resume."""
        with self._lock:
            if self._wire:
                self._wire.close()
                self._wire = None
            lost = [pending for pending in self._pending.values() if error or pending.cancelled]
            self._abandon(lost, error or Unavailable("the request was cancelled"))

    def _reconnect(self) -> None:
        self._fruitless += 1
        if self._fruitless > _FRUITLESS_CONNECTIONS:
            self._fruitless = 0
            raise Unavailable("the daemon keeps dying before it answers; see its log")
        try:
            _, wire, welcome = dial([self._path], self._reconnect_s, self._closed)
        except Unavailable as error:
            raise Unavailable(
                f"the daemon went away, and was not back within {self._reconnect_s:g} s: {error}"
            ) from None
        with self._lock:
            self._wire, self._frame_limit_bytes = wire, welcome.frame_limit_bytes
            for pending in self._pending.values():
                wire.queue(encode(pending.again()))
