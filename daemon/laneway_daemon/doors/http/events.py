"""A streamed reply is sent as events, with comments that keep its connection alive."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from aiohttp import web

from laneway_abi.errors import Error
from laneway_daemon.doors.http.answer_queue import AnswerQueue
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.writers import Writer

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def stream_events(
    request: web.Request, queue: AnswerQueue, writer: Writer, keepalive_s: float
) -> web.StreamResponse:
    """Stream a queue's answers as the HTTP response, in `writer`'s events, until all requests end.

    A failed request ends the stream with the writer's error event, and a lost connection ends it
    quietly. If the format has keep-alive comments, one is sent every `keepalive_s`, unless that is
    0. The writer's heartbeat goes with it if nothing else was sent meanwhile.
    """
    framing, is_silent = writer.framing, True
    response = web.StreamResponse(headers=_HEADERS | {"Content-Type": framing.content_type})

    async def send(events: Iterable[Json], before: bytes = b"") -> None:
        nonlocal is_silent
        if data := before + b"".join(map(framing.frame, events)):
            is_silent = bool(before)
            await response.write(data)

    async def keep_alive() -> None:
        """Write at fixed times, and not after each silence, which spares every token a timer."""
        with suppress(ConnectionError):
            while framing.comment and keepalive_s:
                await asyncio.sleep(keepalive_s)
                await send(writer.heartbeat() if is_silent else (), framing.comment)

    with suppress(ConnectionError):
        await response.prepare(request)
        comments = asyncio.create_task(keep_alive())
        try:
            await send(writer.opening())
            is_silent = True
            while queue.pending:
                answers = await queue.take()
                await send(event for answer in answers for event in writer.events(answer))
        except Error as error:
            await send([writer.failure(error)])
        finally:
            comments.cancel()
        await response.write_eof(framing.end)
    return response


def events_response(writer: Writer, events: Iterable[Json]) -> web.Response:
    """Return a response that holds a whole stream of events."""
    body = b"".join(map(writer.framing.frame, events)) + writer.framing.end
    return web.Response(body=body, headers=_HEADERS | {"Content-Type": writer.framing.content_type})
