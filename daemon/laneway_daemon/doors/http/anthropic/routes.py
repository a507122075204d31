"""Anthropic's routes."""

from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from laneway_abi.protocol.answers import TokenCount
from laneway_abi.protocol.requests import CountTokens
from laneway_daemon.doors.http.access import Visitor
from laneway_daemon.doors.http.anthropic.message import MessageWriter
from laneway_daemon.doors.http.anthropic.requests import NAMES, message_request
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.translation.fields import Json, known_as


def speaks_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


class AnthropicRoutes:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._created_at = datetime.now(UTC).isoformat()

    async def messages(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        fields = await self._relay.read(request)
        with known_as(NAMES):
            chat, stream = message_request(fields, visitor.priority), fields.get("stream", False)
            return await self._relay.respond(
                request, visitor, [chat], partial(MessageWriter, chat), stream=stream
            )

    async def count_tokens(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        with known_as(NAMES):
            chat = message_request(await self._relay.read(request), visitor.priority)
        call = CountTokens(0, chat.messages, chat.options)
        counted = await self._relay.call(visitor, call, TokenCount)
        return web.json_response({"input_tokens": counted.count})

    async def models(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        names = self._relay.served_names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return web.json_response({"data": list(map(self._entry, names)), **page})

    async def model(self, request: web.Request, visitor: Visitor) -> web.StreamResponse:
        name = self._relay.served_name(request.match_info["name"])
        return web.json_response(self._entry(name))

    def _entry(self, name: str) -> Json:
        return {
            "type": "model",
            "id": name,
            "display_name": name,
            "created_at": self._created_at,
            "lifecycle": "active",
        }
