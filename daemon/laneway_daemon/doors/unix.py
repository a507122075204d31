"""The Unix socket's front door."""

import asyncio
import logging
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
    def __init__(self, listener: socket.socket, backend: Backend) -> None:
        self._listener, self._backend = listener, backend
        self._connections: set[_Connection] = set()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def _stop_accepting(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())

    def close(self) -> None:
        """A stream that is cut off here resumes on the next daemon."""
        self._stop_accepting()
        for connection in list(self._connections):
            connection.link.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:  # out of descriptors, and the listener would stay readable
            log.warning("cannot accept a connection: %s", error)
            self._stop_accepting()
            self._retry = self._loop.call_later(_ACCEPT_RETRY_S, self._listen)
            return
        connection = _Connection(sock, self._backend, self._connections.discard)
        self._connections.add(connection)
        if len(self._connections) > MAX_CONNECTIONS:
            connection.dismiss(
                Overloaded(f"the daemon has its limit of {MAX_CONNECTIONS} connections")
            )


class _Connection:
    def __init__(
        self, sock: socket.socket, backend: Backend, forget: Callable[["_Connection"], None]
    ) -> None:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self._caller = Caller(f"uid:{_CREDENTIALS.unpack(credentials)[1]}", object())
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
        self.link.send(Goodbye(error.code, str(error)))
        self.link.close()

    def _on_frame(self, fields: Fields) -> None:
        """A bad request fails alone. A frame that cannot be answered costs the connection."""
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
        if fields.get("type") != "hello":
            raise InvalidRequest("the first frame must be a hello")
        hello, owner = validate(fields, Hello), self._caller.owner
        if (protocol := hello.protocol) < 1:
            raise Unsupported(
                f"there is no protocol {protocol}; this daemon speaks 1 to {SOCKET_PROTOCOL}"
            )
        client = (owner, hello.client) if hello.client else self._caller.client
        self._caller, self._greeted = Caller(owner, client, hello.tenant), True
        self._hello_timer.cancel()
        self.link.send(Welcome(min(protocol, SOCKET_PROTOCOL), RELEASE, REQUEST_LIMIT_BYTES))

    def _dispatch(self, request: AnyRequest) -> None:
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
        if is_last(answer):
            self._handles.pop(answer.id, None)
        self.link.send(answer, fds)

    def _on_congestion(self, congested: bool) -> None:
        for handle in self._handles.values():
            handle.pause(congested)

    def _on_close(self) -> None:
        self._hello_timer.cancel()
        self._forget(self)
        for handle in self._handles.values():
            handle.cancel()
