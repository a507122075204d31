"""OpenAI's Responses API has one route here."""

from aiohttp import web

from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.responses.requests import FIELD_NAMES, translate_response
from laneway_daemon.doors.http.responses.writer import ResponseWriter
from laneway_daemon.doors.http.translation.fields import rename_error_fields


class ResponsesRoutes:
    """This holds the handler of POST /v1/responses, which is OpenAI's Responses API."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    async def create(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /v1/responses with a reply."""
        with rename_error_fields(FIELD_NAMES):
            asked = translate_response(await self._relay.read(request), sender.priority)
            return await self._relay.respond(
                request, sender, [asked.chat], lambda _: ResponseWriter(asked), stream=asked.stream
            )
