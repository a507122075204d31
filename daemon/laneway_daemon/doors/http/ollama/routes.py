"""Ollama's routes."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from laneway_abi.protocol.answers import Tokens
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import Tokenize
from laneway_abi.versions import RELEASE
from laneway_daemon.doors.http.access import Visitor
from laneway_daemon.doors.http.bodies import read_object
from laneway_daemon.doors.http.ollama.models import listed, running, shown
from laneway_daemon.doors.http.ollama.reply import Reply, line
from laneway_daemon.doors.http.ollama.requests import NAMES, Order, chat_order, generate_order
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.translation.fields import Json, known_as

_API_VERSION = "0.14.0"  # clients take it for Ollama's release, and turn features off if it is old


class OllamaRoutes:
    def __init__(self, relay: Relay) -> None:
        self._relay, self._status = relay, relay.backend.status
        self._modified = {"modified_at": datetime.now(UTC).isoformat()}

    async def chat(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return await self._answer(request, visitor, chat_order)

    async def generate(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return await self._answer(request, visitor, generate_order)

    async def tags(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        models = [listed(model) | self._modified for model in (await self._status()).models]
        return web.json_response({"models": models})

    async def ps(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        models = [
            running(model) for model in (await self._status()).models if model.state == "ready"
        ]
        return web.json_response({"models": models})

    async def show(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        fields = await read_object(request)
        name = self._relay.served_name(fields.get("model") or fields.get("name"))
        model = next(model for model in (await self._status()).models if model.name == name)
        return web.json_response(shown(model) | self._modified)

    async def version(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        return web.json_response({"version": _API_VERSION, "laneway": RELEASE})

    async def _answer(
        self, request: web.Request, visitor: Visitor, translate: Callable[[Json, Priority], Order]
    ) -> web.StreamResponse:
        with known_as(NAMES):
            order = translate(await self._relay.read(request), visitor.priority)
            if order.request:
                return await self._relay.respond(
                    request, visitor, [order.request], partial(Reply, order), stream=order.stream
                )
        await self._relay.call(visitor, Tokenize(0, "", order.model), Tokens)  # which loads it
        loaded = line(order) | {"done": True, "done_reason": "load"}
        return web.Response(body=Reply.framing.frame(loaded), content_type="application/json")
