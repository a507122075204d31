"""Sends a streamed reply as server-sent events."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
from aiohttp import web

from laneway_abi.answers import Answer
from laneway_abi.errors import Error
from laneway_daemon.doors.http.errors import error_body
from laneway_daemon.doors.http.replies import Replies

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def _encode(events: Iterable[object]) -> bytes:
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events)


async def stream_events(
    request: web.Request,
    replies: Replies,
    events_for: Callable[[Answer], Iterable[object]],
    keepalive_s: float,
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        comments = asyncio.create_task(_keep_alive(response, keepalive_s))
        try:
            while replies.pending:
                answers = await replies.take()
                await response.write(
                    _encode(event for answer in answers for event in events_for(answer))
                )
        except Error as error:
            await response.write(_encode([error_body(error)]))
        finally:
            comments.cancel()
        await response.write_eof(b"data: [DONE]\n\n")
    return response


async def _keep_alive(response: web.StreamResponse, every_s: float) -> None:
    """Whether or not the stream is silent, which spares every token a timer."""
    with suppress(ConnectionError):
        while every_s:
            await asyncio.sleep(every_s)
            await response.write(b": waiting\n\n")
