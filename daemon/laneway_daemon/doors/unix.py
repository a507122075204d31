"""Clients on this machine reach the daemon through a Unix socket, served here."""

import asyncio
import logging
import os
import socket
import struct
from collections.abc import Callable, Sequence

from laneway_abi.errors import Error, InvalidRequest, Overloaded, Unsupported
from laneway_abi.protocol.answers import Answer, Failed, Goodbye, Welcome, is_last
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES, Fields
from laneway_abi.protocol.options import validate
from laneway_abi.protocol.requests import AnyRequest, Cancel, GetStatus, Hello, ReleaseRows
from laneway_abi.protocol.wire import Wire
from laneway_abi.versions import RELEASE, SOCKET_PROTOCOL
from laneway_daemon.backend import Backend, Caller, Handle
from laneway_daemon.link import Link

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
MAX_REQUESTS_PER_CONNECTION = 256
_HELLO_TIMEOUT_S = 10.0
_ACCEPT_RETRY_S = 0.5
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class UnixDoor:
    """This front door accepts clients on one Unix socket, and passes their requests to a Backend.

    It starts to accept as soon as it is made, and keeps at most MAX_CONNECTIONS open.
    """

    def __init__(self, listener: socket.socket, backend: Backend) -> None:
        self._listener, self._backend = listener, backend
        self._connections: set[_ClientConnection] = set()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def _stop_accepting(self) -> None:
        """Stop watching the listening socket, and cancel any retry after a failed `accept`."""
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())

    def close(self) -> None:
        """Stop accepting, and close every connection, which cancels its open requests.

        A client can resume its streams on the next daemon.
        """
        self._stop_accepting()
        for connection in list(self._connections):
            connection.link.close()

    def _listen(self) -> None:
        """Have the event loop call `_accept` whenever a connection is waiting."""
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Accept one connection, and close it with a `Goodbye` if it is over MAX_CONNECTIONS.

        If `accept` fails, as when descriptors run out, stop accepting for `_ACCEPT_RETRY_S`.
        """
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:  # out of descriptors, and the listener would stay readable
            log.warning("cannot accept a connection: %s", error)
            self._stop_accepting()
            self._retry = self._loop.call_later(_ACCEPT_RETRY_S, self._listen)
            return
        connection = _ClientConnection(sock, self._backend, self._connections.discard)
        self._connections.add(connection)
        if len(self._connections) > MAX_CONNECTIONS:
            connection.dismiss(
                Overloaded(f"the daemon has its limit of {MAX_CONNECTIONS} connections")
            )


class _ClientConnection:
    """This is the daemon's end of one client's Unix socket connection, made by `UnixDoor`.

    It checks the client's `Hello`, submits each request to the Backend under the client's uid, and
    sends the answers back. When it closes, the open requests are cancelled.
    """

    def __init__(
        self, sock: socket.socket, backend: Backend, forget: Callable[["_ClientConnection"], None]
    ) -> None:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        uid = _CREDENTIALS.unpack(credentials)[1]
        self._caller = Caller(f"uid:{uid}", object(), may_manage=uid in (0, os.geteuid()))
        self._backend, self._forget = backend, forget
        self._handles: dict[int, Handle] = {}
        self._greeted = False
        self._hello_timer = asyncio.get_running_loop().call_later(
            _HELLO_TIMEOUT_S, self.dismiss, InvalidRequest("no hello came in time")
        )
        self.link = Link(
            Wire(sock, limit_bytes=REQUEST_LIMIT_BYTES, accept_fds=False),
            self._on_frame,
            self._on_close,
            on_garbage=lambda error: self.dismiss(InvalidRequest(str(error))),
            on_congestion=self._on_congestion,
        )

    def dismiss(self, error: Error) -> None:
        """Send the client a `Goodbye` that reports `error`, and close the connection."""
        self.link.send(Goodbye(error.code, str(error)))
        self.link.close()

    def _on_frame(self, fields: Fields) -> None:
        """Handle one decoded message from the client: first its `Hello`, and then its requests.

        A bad request gets a `Failed` answer. An error in the hello, or in a message whose id is
        missing or in use, closes the connection.
        """
        request_id = fields.get("id")
        try:
            if not self._greeted:
                self._greet(fields)
            elif type(request_id) is not int:
                raise InvalidRequest("a request needs a whole number as its id")
            else:
                self._dispatch(validate(fields, AnyRequest))
        except Error as error:
            if self._greeted and type(request_id) is int and request_id not in self._handles:
                self.link.send(Failed.from_error(request_id, error))
            else:
                self.dismiss(error)

    def _greet(self, fields: Fields) -> None:
        """Check the client's `Hello`, record its client name and tenant, and send a `Welcome`."""
        if fields.get("type") != "hello":
            raise InvalidRequest("the first frame must be a hello")
        hello, owner = validate(fields, Hello), self._caller.owner
        if (protocol := hello.protocol) < 1:
            raise Unsupported(
                f"there is no protocol {protocol}; this daemon speaks 1 to {SOCKET_PROTOCOL}"
            )
        client = (owner, hello.client) if hello.client else self._caller.client
        manages = self._caller.may_manage and not hello.tenant  # a proxy's tenant is someone else
        self._caller, self._greeted = Caller(owner, client, hello.tenant, manages), True
        self._hello_timer.cancel()
        spoken = min(protocol, SOCKET_PROTOCOL)
        self.link.send(Welcome(spoken, RELEASE, REQUEST_LIMIT_BYTES, manages))

    def _dispatch(self, request: AnyRequest) -> None:
        """Submit a new request to the Backend, or apply `Cancel` or `ReleaseRows` to an open one.

        Raise InvalidRequest if a new request's id is in use, and Overloaded if
        MAX_REQUESTS_PER_CONNECTION are open, unless it is a `GetStatus`.
        """
        handle = self._handles.get(request.id)
        full = len(self._handles) >= MAX_REQUESTS_PER_CONNECTION
        if isinstance(request, Cancel):
            if handle:  # or it crossed the last answer
                handle.cancel()
        elif isinstance(request, ReleaseRows):
            if handle:
                handle.release_rows(request.count)
        elif handle:
            raise InvalidRequest(f"the id {request.id} is already in use on this connection")
        elif full and not isinstance(request, GetStatus):
            raise Overloaded(
                f"this connection has its limit of {MAX_REQUESTS_PER_CONNECTION} open requests"
            )
        else:
            self._handles[request.id] = self._backend.submit(request, self._caller, self._send)

    def _send(self, answer: Answer, fds: Sequence[int] = ()) -> None:
        """Send an answer to the client, and free its request's id if it is the last answer."""
        if is_last(answer):
            self._handles.pop(answer.id, None)
        self.link.send(answer, fds)

    def _on_congestion(self, congested: bool) -> None:
        """Pause all the connection's requests while the client is not reading, or resume them."""
        for handle in self._handles.values():
            handle.pause(congested)

    def _on_close(self) -> None:
        """Cancel every request that is open, since the client has gone."""
        self._hello_timer.cancel()
        self._forget(self)
        for handle in self._handles.values():
            handle.cancel()
