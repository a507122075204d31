"""OpenAI's routes for completions and models."""

import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.options import Priority
from laneway_daemon.doors.http.access import Visitor
from laneway_daemon.doors.http.openai.completion import Completion
from laneway_daemon.doors.http.openai.requests import Order, chat_order, completion_order
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.translation.fields import Json, known_as


class OpenAIRoutes:
    def __init__(self, relay: Relay) -> None:
        self._relay, self._settings = relay, relay.settings
        self._created = int(time.time())

    async def models(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return web.json_response(
            {"object": "list", "data": list(map(self._entry, self._relay.served_names))}
        )

    async def model(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return web.json_response(self._entry(self._relay.served_name(request.match_info["name"])))

    async def chat(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return await self._complete(request, visitor, chat_order)

    async def completions(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return await self._complete(request, visitor, completion_order)

    def _entry(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "laneway"}

    async def _complete(
        self, request: web.Request, visitor: Visitor, translate: Callable[[Json, Priority], Order]
    ) -> web.StreamResponse:
        fields, settings = await self._relay.read(request), self._settings
        places = settings.lanes * settings.workers + settings.max_queue
        with known_as({} if "json_schema" in fields else {"json_schema": "response_format"}):
            order = translate(fields, visitor.priority)
            if len(order.requests) > places:
                raise InvalidRequest.of_field(
                    "n",
                    f"{len(order.requests)} choices can never fit this daemon's {places} places",
                )
            return await self._relay.respond(
                request, visitor, order.requests, partial(Completion, order), stream=order.stream
            )
