"""A gateway hands each request from Ray's proxy to the same HTTP door that a daemon has.

Ray speaks ASGI and the door reads connections, so each request becomes a connection in memory. That
is in HTTP/1.0, whose response is a head, and then the body's own bytes until the close.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import closing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_daemon.cluster.backend import ClusterBackend
from laneway_daemon.doors.http.server import HttpDoor
from laneway_daemon.doors.keys import Key
from laneway_daemon.settings import Settings

_HOP_BY_HOP = {b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade"}
_SET_BY_PROXY = {b"connection", b"date", b"server"}


class _MemoryConnection(asyncio.Transport):
    """This asyncio transport stands in for a socket between a `Gateway` and its `HttpDoor`.

    It serves one HTTP request, and collects the response's bytes in `written`.
    """

    def __init__(self, protocol: asyncio.Protocol, addresses: dict[str, Any]) -> None:
        super().__init__(addresses)
        self.written = asyncio.StreamReader(limit=REQUEST_LIMIT_BYTES)
        self._protocol, self._closing = protocol, False
        protocol.connection_made(self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Append bytes of the HTTP response to `written`, from which the `Gateway` reads them."""
        self.written.feed_data(bytes(data))

    def is_closing(self) -> bool:
        """Return whether the response has ended."""
        return self._closing

    def close(self) -> None:
        """Mark the end of `written`, and tell the HTTP server that the connection is lost."""
        if not self._closing:
            self._closing = True
            self.written.feed_eof()
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    abort = close

    def pause_reading(self) -> None:
        """Do nothing, since the HTTP server is given the whole request at the start."""

    resume_reading = pause_reading


class _ConnectionResponse(StreamingResponse):  # type: ignore[misc]
    """This ASGI response streams the body that `HttpDoor` writes to a `_MemoryConnection`.

    It closes that connection when it ends, which is what stops the work of a client that has left.
    """

    def __init__(self, connection: _MemoryConnection, status: int) -> None:
        super().__init__(_read_body(connection.written), status)
        self._connection = connection

    async def __call__(self, *asgi: Any) -> None:
        with closing(self._connection):
            await super().__call__(*asgi)


async def _read_body(written: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Yield a response's body as `HttpDoor` writes it, until the connection closes."""
    while data := await written.read(REQUEST_LIMIT_BYTES):
        yield data


class Gateway:
    """A gateway is the Ray Serve deployment that takes a cluster's HTTP requests.

    It runs the same `HttpDoor` as a daemon, over a `ClusterBackend` that sends the work to the
    replicas, each of which runs a daemon.
    """

    async def __init__(self, settings: Settings, keys: list[Key], replicas: Any) -> None:  # type: ignore[misc]
        self._door = HttpDoor(settings, keys, ClusterBackend(settings, replicas))
        await self._door.open([])

    async def __call__(self, request: Request) -> Response:
        """Pass one ASGI request through the HTTP door, and return its response as a stream."""
        scope, body = request.scope, bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > REQUEST_LIMIT_BYTES:  # which the door will refuse
                break
        protocol = self._door.connection()
        addresses = {"sockname": scope.get("server") or ("", 0), "peername": scope.get("client")}
        connection = _MemoryConnection(protocol, addresses)
        try:
            protocol.data_received(_request_head(scope, len(body)) + body)
            status, *lines = (await connection.written.readuntil(b"\r\n\r\n")).splitlines()[:-1]
        except BaseException:
            connection.close()
            raise
        response = _ConnectionResponse(connection, int(status.split()[1]))
        headers = ((name.lower(), value) for name, _, value in (x.partition(b": ") for x in lines))
        response.raw_headers = _drop_headers(_SET_BY_PROXY, headers)
        return response


def _request_head(scope: Any, body_bytes: int) -> bytes:
    """Return the HTTP/1.0 request line and headers for an ASGI request."""
    headers = [
        *_drop_headers(_HOP_BY_HOP, scope["headers"]),
        (b"content-length", b"%d" % body_bytes),
    ]
    start = b"%s %s HTTP/1.0" % (scope["method"].encode(), scope["raw_path"])
    return b"\r\n".join([start, *map(b": ".join, headers), b"", b""])


def _drop_headers(
    names: set[bytes], headers: Iterable[tuple[bytes, bytes]]
) -> list[tuple[bytes, bytes]]:
    """Return the headers whose names are not among `names`."""
    return [(name, value) for name, value in headers if name not in names]
