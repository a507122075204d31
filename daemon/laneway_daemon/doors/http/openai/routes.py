"""OpenAI's routes serve completions and the list of models."""

import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.records import ModelSummary
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.openai.requests import (
    CompletionRequest,
    translate_chat,
    translate_completion,
)
from laneway_daemon.doors.http.openai.writer import CompletionWriter
from laneway_daemon.doors.http.paths import route_of
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.translation.fields import Json, rename_error_fields


class OpenAIRoutes:
    """These handlers serve OpenAI's /v1/chat/completions, /v1/completions and /v1/models."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._settings = relay, relay.settings
        self._created = int(time.time())

    async def models(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /v1/models with all the served models."""
        models = await self._relay.summaries()
        return web.json_response(
            {"object": "list", "data": list(map(self._describe_model, models))}
        )

    async def model(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /v1/models/NAME with the description of one served model."""
        return web.json_response(
            self._describe_model(await self._relay.details(route_of(request).name))
        )

    async def chat(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /v1/chat/completions with `n` replies, whole or streamed."""
        return await self._complete(request, sender, translate_chat)

    async def completions(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /v1/completions with `n` replies to each prompt, whole or streamed."""
        return await self._complete(request, sender, translate_completion)

    def _describe_model(self, model: ModelSummary) -> Json:
        """Return a model as OpenAI's API does, with its context as vLLM and OpenRouter name it."""
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "laneway",
            **dict.fromkeys(("context_length", "max_model_len"), model.context or None),
        }

    async def _complete(
        self,
        request: web.Request,
        sender: HttpCaller,
        translate: Callable[[Json, Priority], CompletionRequest],
    ) -> web.StreamResponse:
        """Read a completion request's body, `translate` it, and respond with its replies.

        Raise InvalidRequest if it asks for more replies than the lanes and the queue can hold
        together.
        """
        fields, settings = await self._relay.read(request), self._settings
        places = settings.lanes * settings.workers + settings.max_queue
        with rename_error_fields(
            {} if "json_schema" in fields else {"json_schema": "response_format"}
        ):
            asked = translate(fields, self._relay.priority(sender, fields["model"]))
            if len(asked.requests) > places:
                raise InvalidRequest.of_field(
                    "n",
                    f"{len(asked.requests)} choices can never fit this daemon's {places} places",
                )
            return await self._relay.respond(
                request,
                sender,
                asked.requests,
                partial(CompletionWriter, asked),
                stream=asked.stream,
            )
