"""Anthropic's routes serve messages, counts of tokens and the list of models."""

from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from laneway_abi.protocol.answers import TokenCount
from laneway_abi.protocol.records import ModelSummary
from laneway_abi.protocol.requests import CountTokens
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.anthropic.requests import FIELD_NAMES, translate_message
from laneway_daemon.doors.http.anthropic.writer import MessageWriter
from laneway_daemon.doors.http.paths import route_of
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.translation.fields import Json, rename_error_fields


def speaks_anthropic(request: web.Request) -> bool:
    """Return whether a request's path is under /v1/messages or it has `anthropic-version` set."""
    return (
        route_of(request).path.startswith("/v1/messages") or "anthropic-version" in request.headers
    )


class AnthropicRoutes:
    """These handlers serve Anthropic's /v1/messages, /v1/messages/count_tokens and /v1/models."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._created_at = datetime.now(UTC).isoformat()

    async def messages(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /v1/messages with a reply."""
        fields = await self._relay.read(request)
        with rename_error_fields(FIELD_NAMES):
            chat = translate_message(fields, self._relay.priority(sender, fields["model"]))
            stream = fields.get("stream", False)
            return await self._relay.respond(
                request, sender, [chat], partial(MessageWriter, chat), stream=stream
            )

    async def count_tokens(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /v1/messages/count_tokens with the number of tokens in a chat's prompt."""
        fields = await self._relay.read(request)
        with rename_error_fields(FIELD_NAMES):
            chat = translate_message(fields, self._relay.priority(sender, fields["model"]))
        call = CountTokens(0, chat.messages, chat.options)
        counted = await self._relay.call(sender, call, TokenCount)
        return web.json_response({"input_tokens": counted.count})

    async def models(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /v1/models with all the served models, on one page."""
        models = await self._relay.summaries()
        first, last = (models[0].name, models[-1].name) if models else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        return web.json_response({"data": list(map(self._describe_model, models)), **page})

    async def model(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /v1/models/NAME with the description of one served model."""
        model = await self._relay.details(route_of(request).name)
        return web.json_response(self._describe_model(model))

    def _describe_model(self, model: ModelSummary) -> Json:
        """Return a model as Anthropic's API describes one."""
        return {
            "type": "model",
            "id": model.name,
            "display_name": model.name,
            "max_input_tokens": model.context or None,
            "created_at": self._created_at,
            "lifecycle": "active",
        }
