"""llama-server's routes fill in the middle, continue a prompt, and describe a model."""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from laneway_abi.protocol.answers import Text
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.requests import Chat, RenderChat
from laneway_abi.versions import RELEASE
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.llama_server.requests import (
    FIELD_NAMES,
    LlamaRequest,
    translate_completion,
    translate_infill,
)
from laneway_daemon.doors.http.llama_server.writer import LlamaWriter
from laneway_daemon.doors.http.openai.requests import translate_chat
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.translation.fields import Json, rename_error_fields


class LlamaServerRoutes:
    """These handlers serve /infill, /completion, /apply-template and /props."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    async def infill(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /infill with the text between a prefix and a suffix."""
        return await self._reply(request, sender, translate_infill)

    async def completion(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /completion with the continuation of a raw prompt."""
        return await self._reply(request, sender, translate_completion)

    async def apply_template(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /apply-template with the prompt for the body of an OpenAI chat."""
        fields = await self._relay.read(request)
        chat = translate_chat(fields, self._relay.priority(sender, fields["model"])).requests[0]
        assert isinstance(chat, Chat)
        rendered = await self._relay.call(sender, RenderChat(0, chat.messages, chat.options), Text)
        return json_response({"prompt": rendered.text})

    async def props(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /props with a model's context, template and defaults."""
        named = await self._relay.resolve({"model": request.query.get("model")})
        model, settings = await self._relay.details(named["model"]), self._relay.settings
        return json_response(
            {
                "default_generation_settings": {"n_ctx": model.context, "params": model.options},
                "total_slots": settings.lanes * settings.workers,
                "model_alias": model.name,
                "model_path": model.name,
                "chat_template": model.template,
                "modalities": {"vision": False, "audio": False},
                "build_info": f"laneway-{RELEASE}",
                "is_sleeping": not model.loaded,
            }
        )

    async def _reply(
        self,
        request: web.Request,
        sender: HttpCaller,
        translate: Callable[[Json, Priority], LlamaRequest],
    ) -> web.StreamResponse:
        """Translate a request's body, and respond with its reply."""
        fields = await self._relay.read(request)
        with rename_error_fields(FIELD_NAMES):
            asked = translate(fields, self._relay.priority(sender, fields["model"]))
            writer_for = partial(LlamaWriter, asked)
            return await self._relay.respond(
                request, sender, [asked.request], writer_for, stream=asked.body.stream
            )
