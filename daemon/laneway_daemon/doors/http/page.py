"""The web page at `/` has static files, which need no API key, and /timeline, which does."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import cache, partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from laneway_daemon.backend import Backend
from laneway_daemon.doors.http.access import HttpCaller, Route
from laneway_daemon.doors.http.paths import route_of

_FILES = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next: no string can ever be parsed as markup
    "trusted-types 'none'",
)
_FILE_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_FEED_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}
_STALLED_S = 30  # a watcher that reads nothing for so long gives up its place


def page_routes(backend: Backend, require_key: Callable[[Route], Handler]) -> list[web.RouteDef]:
    """Return the web page's routes: /, /static/NAME and /timeline.

    Only /timeline is wrapped in `require_key`, which checks the API key.
    """
    return [
        web.get("/", _serve_file),
        web.get("/static/{name}", _serve_file),
        web.get("/timeline", require_key(partial(_stream_timeline, backend)), allow_head=False),
    ]


@cache
def _read_static_files() -> dict[str, bytes]:
    """Return the bytes of all the web page's files in `static/`, by name.

    They are read once and together, so that an upgrade on disk cannot mix two versions.
    """
    return {path.name: path.read_bytes() for path in _FILES.iterdir() if path.suffix in _TYPES}


async def _serve_file(request: web.Request) -> web.StreamResponse:
    """Answer GET /static/NAME with that file of the web page or 404, and GET / with index.html."""
    if (name := route_of(request).name or "index.html") not in _read_static_files():
        raise web.HTTPNotFound
    return web.Response(
        body=_read_static_files()[name],
        content_type=_TYPES[Path(name).suffix],
        charset="utf-8",
        headers=_FILE_HEADERS,
    )


async def _stream_timeline(
    backend: Backend, request: web.Request, sender: HttpCaller
) -> web.StreamResponse:
    """Answer GET /timeline with the lanes' state, and then its changes, as server-sent events.

    It ends at shutdown, when the client leaves, or when a write stalls for `_STALLED_S`.
    """
    response = web.StreamResponse(headers=_FEED_HEADERS)
    with suppress(ConnectionError):
        try:
            async with aclosing(backend.watch_lanes()) as updates:
                async for update in updates:
                    await response.prepare(request)  # only now, so that a refusal has its status
                    async with asyncio.timeout(_STALLED_S):
                        await response.write(b"data: %s\n\n" % msgspec.json.encode(update))
        except TimeoutError:
            if request.transport:
                request.transport.abort()
    return response
