"""Ollama's routes serve replies and describe the models."""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from laneway_abi.protocol.answers import Done
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import LoadModel
from laneway_abi.versions import RELEASE
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.bodies import read_object
from laneway_daemon.doors.http.ollama.keep_alive import read_keep_alive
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
        self._relay = relay

    async def chat(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /api/chat with a reply, or only load the model if there are no messages."""
        return await self._reply_or_load(request, sender, translate_chat)

    async def generate(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /api/generate with a reply, or only load the model if there is no prompt."""
        return await self._reply_or_load(request, sender, translate_generate)

    async def tags(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /api/tags with all the served models."""
        models = await self._relay.summaries()
        return web.json_response({"models": list(map(describe_for_tags, models))})

    async def ps(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /api/ps with the models that are loaded."""
        models = [model for model in await self._relay.summaries() if model.loaded]
        return web.json_response({"models": list(map(describe_for_ps, models))})

    async def show(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /api/show with the description of one model."""
        fields = await read_object(request)
        model = await self._relay.details(fields.get("model") or fields.get("name"))
        return web.json_response(describe_for_show(model))

    async def version(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /api/version with the release of Ollama that is imitated, and Laneway's."""
        return web.json_response({"version": _API_VERSION, "laneway": RELEASE})

    async def _reply_or_load(
        self,
        request: web.Request,
        sender: HttpCaller,
        translate: Callable[[Json, Priority], OllamaRequest],
    ) -> web.StreamResponse:
        """Translate a body and send its reply, or with no prompt load or unload the model.

        To unload a model takes its own name, so that a mistaken one unloads no other.
        """
        fields = await read_object(request)
        keep_alive = read_keep_alive(fields.get("keep_alive"))
        if keep_alive == 0 and not any(map(fields.get, ("prompt", "suffix", "messages"))):
            self._relay.backend.models.named(fields.get("model"))
        with rename_error_fields(FIELD_NAMES):
            fields = await self._relay.resolve(fields)
            asked = translate(fields, self._relay.priority(sender, fields["model"]))
            if asked.request:
                return await self._relay.respond(
                    request,
                    sender,
                    [asked.request],
                    partial(OllamaWriter, asked),
                    stream=asked.stream,
                )
        await self._relay.call(sender, LoadModel(0, asked.model, keep_alive), Done)
        ending = {"done": True, "done_reason": "unload" if keep_alive == 0 else "load"}
        return web.Response(
            body=OllamaWriter.framing.frame(reply_line(asked) | ending),
            content_type="application/json",
        )
