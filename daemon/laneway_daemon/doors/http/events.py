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
    0.
    """
    framing = writer.framing
    response = web.StreamResponse(headers=_HEADERS | {"Content-Type": framing.content_type})

    async def send(events: Iterable[Json]) -> None:
        await response.write(b"".join(map(framing.frame, events)))

    with suppress(ConnectionError):
        await response.prepare(request)
        comments = asyncio.create_task(_keep_alive(response, framing.comment, keepalive_s))
        try:
            await send(writer.opening())
            while queue.pending:
                answers = await queue.take()
                await send(event for answer in answers for event in writer.events(answer))
        except Error as error:
            await send([writer.failure(error)])
        finally:
            comments.cancel()
        await response.write_eof(framing.end)
    return response


async def _keep_alive(response: web.StreamResponse, comment: bytes, every_s: float) -> None:
    """Write the keep-alive `comment` every `every_s` seconds, unless it is empty or that is 0.

    It is written whether or not the stream is silent, which spares every token a timer.
    """
    with suppress(ConnectionError):
        while comment and every_s:
            await asyncio.sleep(every_s)
            await response.write(comment)
