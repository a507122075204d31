"""Ollama's routes serve replies and describe the models."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from laneway_abi.protocol.answers import Tokens
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import Tokenize
from laneway_abi.versions import RELEASE
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.bodies import read_object
from laneway_daemon.doors.http.ollama.models import (
    describe_for_ps,
    describe_for_show,
    describe_for_tags,
)
from laneway_daemon.doors.http.ollama.requests import (
    FIELD_NAMES,
    OllamaRequest,
    translate_chat,
    translate_generate,
)
from laneway_daemon.doors.http.ollama.writer import OllamaWriter, reply_line
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.translation.fields import Json, rename_error_fields

_API_VERSION = "0.14.0"  # clients take it for Ollama's release, and turn features off if it is old


class OllamaRoutes:
    """These handlers serve Ollama's API under /api/: chat, generate, tags, ps, show and version."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._status = relay, relay.backend.status
        self._modified = {"modified_at": datetime.now(UTC).isoformat()}

    async def chat(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /api/chat with a reply, or only load the model if there are no messages."""
        return await self._reply_or_load(request, sender, translate_chat)

    async def generate(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /api/generate with a reply, or only load the model if there is no prompt."""
        return await self._reply_or_load(request, sender, translate_generate)

    async def tags(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /api/tags with all the served models."""
        models = [
            describe_for_tags(model) | self._modified for model in (await self._status()).models
        ]
        return web.json_response({"models": models})

    async def ps(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /api/ps with the models that are loaded."""
        models = [
            describe_for_ps(model)
            for model in (await self._status()).models
            if model.state == "ready"
        ]
        return web.json_response({"models": models})

    async def show(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /api/show with the description of one model."""
        fields = await read_object(request)
        name = self._relay.served_name(fields.get("model") or fields.get("name"))
        model = next(model for model in (await self._status()).models if model.name == name)
        kind = model.kind or {each.name: each.kind for each in await self._relay.summaries()}[name]
        return web.json_response(describe_for_show(model, kind or "chat") | self._modified)

    async def version(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /api/version with the release of Ollama that is imitated, and Laneway's."""
        return web.json_response({"version": _API_VERSION, "laneway": RELEASE})

    async def _reply_or_load(
        self,
        request: web.Request,
        sender: HttpCaller,
        translate: Callable[[Json, Priority], OllamaRequest],
    ) -> web.StreamResponse:
        """Translate a body and send its reply, or only load the model if it has no prompt."""
        with rename_error_fields(FIELD_NAMES):
            asked = translate(await self._relay.read(request), sender.priority)
            if asked.request:
                return await self._relay.respond(
                    request,
                    sender,
                    [asked.request],
                    partial(OllamaWriter, asked),
                    stream=asked.stream,
                )
        await self._relay.call(sender, Tokenize(0, "", asked.model), Tokens)  # which loads it
        loaded = reply_line(asked) | {"done": True, "done_reason": "load"}
        return web.Response(
            body=OllamaWriter.framing.frame(loaded), content_type="application/json"
        )
