"""A connection carries all of a client's requests, and outlives a daemon's death."""

import os
import select
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from laneway._dial import SocketPath, dial, socket_paths
from laneway._replies import Delta, PendingRequest, PendingStream
from laneway_abi.errors import Error, InvalidRequest, Unavailable, error_for
from laneway_abi.protocol.answers import AnyAnswer, Goodbye, Started
from laneway_abi.protocol.frames import Fields, body_bytes, encode, typed_reader
from laneway_abi.protocol.requests import Cancel, ReleaseRows
from laneway_abi.protocol.wire import Wire

_read_answer = typed_reader(AnyAnswer | Goodbye)

DEFAULT_RECONNECT_S = 30.0
# After this many in a row, it seems that one of the open requests is what kills the daemon.
_MAX_UNANSWERED_RECONNECTS = 32


class _Wakeup:
    """With this eventfd, any thread can wake a `Connection`'s I/O thread from its `poll`."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def set(self) -> None:
        """Wake the I/O thread."""
        os.eventfd_write(self.fd, 1)


def _run_io_thread(wakeup: _Wakeup, weak_connection: "weakref.ref[Connection]") -> None:
    """Read from and write to a connection's socket until the connection is closed or collected.

    The thread drops its reference while it waits, so that a connection which nobody holds is
    closed.
    """
    wire = None
    while (connection := weak_connection()) and (waiting := connection.prepare_poll()):
        (poll, wire), connection = waiting, None
        if wakeup.fd in dict(poll.poll()):
            os.eventfd_read(wakeup.fd)
        if wire and (connection := weak_connection()):
            connection.transfer(wire)
    if wire:
        wire.close()


class Connection:
    """A connection sends a client's requests to the daemon, and receives answers on its own thread.

    If the daemon dies, that I/O thread reconnects and resumes the open requests. Of the methods
    that a client calls, only the constructor blocks, so `Client` and `AsyncClient` share this
    class.
    """

    def __init__(self, path: SocketPath, wait_s: float, reconnect_s: float) -> None:
        self._closed = threading.Event()
        self._path, wire, welcome = dial(socket_paths(path), wait_s, self._closed)
        self._wire: Wire | None = wire
        self._frame_limit_bytes, self.may_manage = welcome.frame_limit_bytes, welcome.may_manage
        self._reconnect_s = reconnect_s
        self._unanswered_reconnects = 0
        self._pid = os.getpid()
        self._pending: dict[int, PendingRequest] = {}
        self._lock = threading.Lock()
        self._wakeup = _Wakeup()
        threading.Thread(
            target=_run_io_thread,
            args=(self._wakeup, weakref.ref(self)),
            name="laneway",
            daemon=True,
        ).start()
        weakref.finalize(self, self._wakeup.set)

    def submit(self, pending: PendingRequest) -> None:
        """Send a request without waiting, and keep it so that its answers reach `pending`.

        It raises `InvalidRequest` if the request is too large, and `Unavailable` if the client is
        closed or was inherited through a fork.
        """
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

    def cancel(self, pending: PendingRequest) -> None:
        """Ask the daemon to stop an open request, or end it locally if no daemon is connected."""
        with self._lock:
            if pending.outcome is None and not pending.cancelled:
                pending.cancelled = True
                if self._wire:
                    self._send(encode(Cancel(pending.request.id)))
                else:
                    self._abandon([pending], Unavailable("the request was cancelled"))

    def check_or_watch(
        self, pending: PendingRequest, ready: Callable[[], object], wake: Callable[[], None]
    ) -> bool:
        """Return True if a request has ended or `ready()` holds, or else register `wake`.

        In the second case it returns False, and `wake` is called once, with the lock held, when the
        request next gets an answer or ends.
        """
        with self._lock:
            if pending.outcome is not None or ready():
                return True
            pending.waiters.append(wake)
            return False

    def take_delta(self, reply: PendingStream, *, with_logits: bool = True) -> Delta | None:
        """Remove and return a reply's oldest unread `Delta`, or None if there is none.

        If the request asked for logits, this also sends `ReleaseRows`, to free their ring's slots.
        """
        with self._lock:
            if not reply.unread:
                return None
            delta = reply.take(with_logits=with_logits)
            if reply.request.options.logits and reply.outcome is None:
                self._send(encode(ReleaseRows(reply.request.id, reply.tokens_read)))
            return delta

    def close(self) -> None:
        """Cancel every open request and shut the socket, which makes the daemon stop the work.

        In a forked child this does nothing, since the socket is the parent's.
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._wakeup.set()
            for pending in self._pending.values():
                pending.cancelled = True
            self._abandon(list(self._pending.values()), Unavailable("the client was closed"))
            if self._wire:
                with suppress(OSError):
                    self._wire.socket.shutdown(socket.SHUT_RDWR)

    def _send(self, frame: bytes) -> None:
        """Queue an encoded message and write what the socket takes, or drop it if disconnected.

        The I/O thread is woken to write the rest, or to reconnect. The caller holds the lock.
        """
        if self._wire:
            self._wire.queue(frame)
            with suppress(OSError):
                self._wire.flush()
        if not self._wire or self._wire.unsent_bytes:
            self._wakeup.set()

    def _abandon(self, abandoned: list[PendingRequest], error: Error) -> None:
        """End these requests without the daemon's answer, each with its own copy of `error`."""
        for pending in abandoned:
            pending.abandon(type(error)(str(error)))
            self._wake_waiters(pending)

    def _wake_waiters(self, pending: PendingRequest) -> None:
        """Wake those who wait on a request, and forget the request if it has ended."""
        if pending.outcome is not None:
            del self._pending[pending.request.id]
        while pending.waiters:
            pending.waiters.pop()()

    def prepare_poll(self) -> "tuple[select.poll, Wire | None] | None":
        """Return the `select.poll` for the I/O thread to wait on and the `Wire`, or None if closed.

        If requests are open and the daemon has gone, this first blocks to reconnect. With none
        open, the `Wire` may be None.
        """
        while self._pending and not self._wire and not self._closed.is_set():
            self._run_or_disconnect(self._reconnect)
        if self._closed.is_set():
            self._disconnect(None)
            return None
        poll = select.poll()
        poll.register(self._wakeup.fd, select.POLLIN)
        if wire := self._wire:  # without one, the next request wakes the thread to reconnect
            poll.register(wire.socket, select.POLLIN | (select.POLLOUT if wire.unsent_bytes else 0))
        return poll, wire

    def transfer(self, wire: Wire) -> None:
        """Read and dispatch the daemon's answers, and write queued requests, on the I/O thread."""

        def receive_and_flush() -> None:
            with self._lock:
                for fields in wire.receive():
                    self._handle_answer(fields, wire)
                with suppress(ConnectionError):  # its last answers may still be there to read
                    wire.flush()

        self._run_or_disconnect(receive_and_flush)

    def _run_or_disconnect(self, work: Callable[[], None]) -> None:
        """Run `work`, and disconnect if it raises.

        After a lost socket the open requests will resume. Any other error fails them.
        """
        try:
            work()
        except (EOFError, ConnectionError):
            self._disconnect(None)
        except Error as error:
            self._disconnect(error)
        except Exception as error:  # or every caller would wait for ever
            self._disconnect(Unavailable(f"the connection to the daemon failed: {error!r}"))

    def _handle_answer(self, fields: Fields, wire: Wire) -> None:
        """Pass one message to the request that it answers, or raise the error of a `Goodbye`."""
        answer = _read_answer(fields)
        if isinstance(answer, Goodbye):
            raise error_for(answer.code, answer.message)
        if not isinstance(answer, Started):
            self._unanswered_reconnects = 0
        if pending := self._pending.get(answer.id):
            pending.accept(answer, wire.take_fd)
            self._wake_waiters(pending)

    def _disconnect(self, error: Error | None) -> None:
        """Close the socket, and fail every open request if there is an `error`.

        Without an error, the requests that were not cancelled resume after a reconnection.
        """
        with self._lock:
            if self._wire:
                self._wire.close()
                self._wire = None
            lost = [pending for pending in self._pending.values() if error or pending.cancelled]
            self._abandon(lost, error or Unavailable("the request was cancelled"))

    def _reconnect(self) -> None:
        """Connect to the restarted daemon, and queue every open request to resume there.

        It raises `Unavailable` if no daemon is back within `reconnect_s`, or if the daemon keeps
        dying before it answers.
        """
        self._unanswered_reconnects += 1
        if self._unanswered_reconnects > _MAX_UNANSWERED_RECONNECTS:
            self._unanswered_reconnects = 0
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
                wire.queue(encode(pending.next_request()))
