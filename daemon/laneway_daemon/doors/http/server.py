"""Serves the routes on aiohttp, behind the access checks."""

import asyncio
import logging
import socket
from collections.abc import Awaitable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from laneway_abi.errors import Error, Overloaded, Unavailable, error_for
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_daemon.backend import Backend
from laneway_daemon.doors.http.access import Access, Route, Visitor
from laneway_daemon.doors.http.anthropic.errors import anthropic_error
from laneway_daemon.doors.http.anthropic.routes import AnthropicRoutes, speaks_anthropic
from laneway_daemon.doors.http.errors import Shape, error_response
from laneway_daemon.doors.http.native import NativeRoutes
from laneway_daemon.doors.http.ollama.errors import ollama_error
from laneway_daemon.doors.http.ollama.routes import OllamaRoutes
from laneway_daemon.doors.http.openai.errors import openai_error
from laneway_daemon.doors.http.openai.routes import OpenAIRoutes
from laneway_daemon.doors.http.page import page_routes
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.responses.routes import ResponsesRoutes
from laneway_daemon.doors.keys import Key
from laneway_daemon.settings import Settings

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 1024  # each may be holding a body
_IDLE_CONNECTION_S = 75
_LAST_WRITES_S = 0.25


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """aiohttp's report of malformed HTTP holds the bytes, which may be a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log.addFilter(_quotes_no_request)


class HttpDoor:
    def __init__(self, settings: Settings, keys: list[Key], backend: Backend) -> None:
        self._access = Access(settings, keys)
        self._open_requests = 0
        relay = Relay(settings, backend)
        openai, responses, native = OpenAIRoutes(relay), ResponsesRoutes(relay), NativeRoutes(relay)
        anthropic, ollama = AnthropicRoutes(relay), OllamaRoutes(relay)
        app = web.Application(middlewares=[self._guard], client_max_size=REQUEST_LIMIT_BYTES)
        app.on_response_prepare.append(self._add_cors)
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._keyed(openai.chat)),
                web.post("/v1/completions", self._keyed(openai.completions)),
                web.get("/v1/models", self._keyed(_either(anthropic.models, openai.models))),
                web.get(
                    "/v1/models/{name:.+}", self._keyed(_either(anthropic.model, openai.model))
                ),
                web.post("/v1/responses", self._keyed(responses.create)),
                web.post("/v1/messages", self._keyed(anthropic.messages)),
                web.post("/v1/messages/count_tokens", self._keyed(anthropic.count_tokens)),
                web.post("/api/chat", self._keyed(ollama.chat)),
                web.post("/api/generate", self._keyed(ollama.generate)),
                web.post("/api/show", self._keyed(ollama.show)),
                web.get("/api/tags", self._keyed(ollama.tags)),
                web.get("/api/ps", self._keyed(ollama.ps)),
                web.get("/api/version", self._keyed(ollama.version)),
                web.post("/tokenize", self._keyed(native.tokenize)),
                web.post("/detokenize", self._keyed(native.detokenize)),
                web.get("/metrics", self._keyed(native.metrics)),
                web.get("/health", native.health),
                *page_routes(backend, self._keyed),
            ]
        )
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,  # a client that leaves stops its work
            access_log=None,
            logger=log,
            auto_decompress=False,
            keepalive_timeout=_IDLE_CONNECTION_S,
            shutdown_timeout=_LAST_WRITES_S,
        )

    async def open(self, listeners: list[socket.socket]) -> None:
        await self._runner.setup()
        for listener in listeners:
            await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    def connection(self) -> asyncio.Protocol:
        """For a transport that came from no listener. The door must be open."""
        assert self._runner.server
        return self._runner.server()

    async def close(self) -> None:
        await self._runner.cleanup()

    def _keyed(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            visitor = self._access.identify(request)
            if self._open_requests >= MAX_OPEN_REQUESTS:
                raise Overloaded(
                    f"{MAX_OPEN_REQUESTS} HTTP requests are open, which is the limit; "
                    "try again shortly"
                )
            self._open_requests += 1
            try:
                return await route(request, visitor)
            finally:
                self._open_requests -= 1

        return handle

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._access.check_browser(request)
            return _preflight(request) if request.method == "OPTIONS" else await handler(request)
        except Error as error:
            return _refusal(request, error)
        except web.HTTPNotFound:
            return _refusal(
                request, error_for("not_found", f"there is no route {request.path[:100]!r}")
            )
        except web.HTTPMethodNotAllowed as refusal:
            allowed = refusal.headers["Allow"]
            response = _refusal(
                request, error_for("method_not_allowed", f"this route takes {allowed}")
            )
            response.headers["Allow"] = allowed
            return response
        except ConnectionError:
            return _refusal(request, Unavailable("the connection was lost"))

    async def _add_cors(self, request: web.Request, response: web.StreamResponse) -> None:
        if origin := self._access.shared_origin(request):
            response.headers.update(
                {
                    "Access-Control-Allow-Origin": origin,
                    "Access-Control-Expose-Headers": "Retry-After",
                    "Vary": "Origin",
                }
            )


def _either(anthropic: Route, openai: Route) -> Route:
    """For a path that both APIs have."""

    def route(request: web.Request, visitor: Visitor) -> Awaitable[web.StreamResponse]:
        return (anthropic if speaks_anthropic(request) else openai)(request, visitor)

    return route


def _refusal(request: web.Request, error: Error) -> web.Response:
    shape: Shape = ollama_error if request.path.startswith("/api/") else openai_error
    return error_response(error, anthropic_error if speaks_anthropic(request) else shape)


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return web.Response(
        status=204,
        headers={
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked,
        },
    )
