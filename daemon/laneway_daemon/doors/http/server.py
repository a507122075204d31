"""The HTTP door serves the routes on aiohttp, behind the access checks."""

import asyncio
import logging
import socket
from collections.abc import Awaitable
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from laneway_abi.errors import Error, Overloaded, Unavailable, error_for
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_daemon.backend import Backend
from laneway_daemon.doors.http.access import AccessPolicy, HttpCaller, Route
from laneway_daemon.doors.http.anthropic.errors import anthropic_error
from laneway_daemon.doors.http.anthropic.routes import AnthropicRoutes, speaks_anthropic
from laneway_daemon.doors.http.errors import ErrorWriter, error_response
from laneway_daemon.doors.http.llama_server.routes import LlamaServerRoutes
from laneway_daemon.doors.http.native import NativeRoutes
from laneway_daemon.doors.http.ollama import embeddings as ollama_vectors
from laneway_daemon.doors.http.ollama import library
from laneway_daemon.doors.http.ollama.errors import ollama_error
from laneway_daemon.doors.http.ollama.routes import OllamaRoutes
from laneway_daemon.doors.http.openai.embeddings import embeddings
from laneway_daemon.doors.http.openai.errors import openai_error
from laneway_daemon.doors.http.openai.routes import OpenAIRoutes
from laneway_daemon.doors.http.page import page_routes
from laneway_daemon.doors.http.paths import ROUTE, find_route, route_of
from laneway_daemon.doors.http.relay import Relay
from laneway_daemon.doors.http.rerank import rerank
from laneway_daemon.doors.http.responses.routes import ResponsesRoutes
from laneway_daemon.doors.http.translation.notes import (
    DROPPED_HEADER,
    IGNORED_HEADER,
    Notes,
    current_notes,
)
from laneway_daemon.doors.keys import Key
from laneway_daemon.settings import Settings

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 1024  # each may be holding a body
_IDLE_CONNECTION_S = 75
_LAST_WRITES_S = 0.25
_EXPOSED_HEADERS = f"Retry-After, {IGNORED_HEADER}, {DROPPED_HEADER}"
_NOTES = web.RequestKey("notes", Notes)


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """Return False for a log record about malformed HTTP, so that the logger drops it.

    aiohttp's error holds the request's bytes, which may be a prompt.
    """
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log.addFilter(_quotes_no_request)


class HttpDoor:
    """This front door is the aiohttp server for every dialect, `NativeRoutes` and the web page.

    It checks access, and passes requests to a Backend. A daemon runs it on listening sockets, and a
    cluster's `Gateway` on connections in memory.
    """

    def __init__(self, settings: Settings, keys: list[Key], backend: Backend) -> None:
        self._access = AccessPolicy(settings, keys)
        self._open_requests = 0
        self._is_strict, self._logged_names = settings.strict_requests, set[str]()
        relay = Relay(settings, backend)
        openai, native, llama = OpenAIRoutes(relay), NativeRoutes(relay), LlamaServerRoutes(relay)
        self._responses = responses = ResponsesRoutes(relay)
        anthropic, ollama = AnthropicRoutes(relay), OllamaRoutes(relay)
        app = web.Application(
            middlewares=[self._check_and_report], client_max_size=REQUEST_LIMIT_BYTES
        )
        app.on_response_prepare.append(self._add_headers)
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._require_key(openai.chat)),
                web.post("/v1/completions", self._require_key(openai.completions)),
                web.get(
                    "/v1/models",
                    self._require_key(_route_by_dialect(anthropic.models, openai.models)),
                ),
                web.get(
                    "/v1/models/{name:.+}",
                    self._require_key(_route_by_dialect(anthropic.model, openai.model)),
                ),
                web.post("/v1/embeddings", self._require_key(partial(embeddings, relay))),
                *(
                    web.post(f"{version}/rerank", self._require_key(partial(rerank, relay)))
                    for version in ("", "/v1", "/v2")
                ),
                web.post("/v1/responses", self._require_key(responses.create)),
                web.get("/v1/responses/{name}", self._require_key(responses.retrieve)),
                web.delete("/v1/responses/{name}", self._require_key(responses.delete)),
                web.post("/infill", self._require_key(llama.infill)),
                web.post("/completion", self._require_key(llama.completion)),
                web.post("/apply-template", self._require_key(llama.apply_template)),
                web.get("/props", self._require_key(llama.props)),
                web.post("/v1/messages", self._require_key(anthropic.messages)),
                web.post("/v1/messages/count_tokens", self._require_key(anthropic.count_tokens)),
                web.post("/api/chat", self._require_key(ollama.chat)),
                web.post("/api/generate", self._require_key(ollama.generate)),
                web.post("/api/embed", self._require_key(partial(ollama_vectors.embed, relay))),
                web.post(
                    "/api/embeddings", self._require_key(partial(ollama_vectors.embeddings, relay))
                ),
                web.post("/api/pull", self._require_key(partial(library.pull, relay))),
                web.post("/api/copy", self._require_key(partial(library.copy, relay))),
                web.delete("/api/delete", self._require_key(partial(library.delete, relay))),
                web.post("/api/show", self._require_key(ollama.show)),
                web.get("/api/tags", self._require_key(ollama.tags)),
                web.get("/api/ps", self._require_key(ollama.ps)),
                web.get("/api/version", self._require_key(ollama.version)),
                web.post("/tokenize", self._require_key(native.tokenize)),
                web.post("/detokenize", self._require_key(native.detokenize)),
                web.get("/metrics", self._require_key(native.metrics)),
                web.get("/health", native.health),
                *page_routes(backend, self._require_key),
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
        """Start to serve on sockets that are already bound."""
        await self._runner.setup()
        for listener in listeners:
            await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    def connection(self) -> asyncio.Protocol:
        """Return an asyncio protocol that serves one HTTP connection on the caller's transport.

        A cluster's `Gateway` uses it in place of a listening socket. Call `open` first.
        """
        assert self._runner.server
        return self._runner.server()

    async def close(self) -> None:
        """Stop listening, and close each connection after a moment for its last writes."""
        await self._runner.cleanup()
        await self._responses.close()

    def _require_key(self, route: Route) -> Handler:
        """Return a handler that checks the API key and MAX_OPEN_REQUESTS, and then runs `route`."""

        async def handle(request: web.Request) -> web.StreamResponse:
            """Identify the caller, and run the route unless too many requests are open."""
            sender = self._access.identify(request)
            if self._open_requests >= MAX_OPEN_REQUESTS:
                raise Overloaded(
                    f"{MAX_OPEN_REQUESTS} HTTP requests are open, which is the limit; "
                    "try again shortly"
                )
            self._open_requests += 1
            try:
                return await route(request, sender)
            finally:
                self._open_requests -= 1

        return handle

    @web.middleware
    async def _check_and_report(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check a request's Host and Origin, and then run its route or answer a CORS preflight.

        This middleware turns a Laneway Error, a 404, a 405 or a lost connection into an error
        response in the request's dialect.
        """
        request[ROUTE] = route = await find_route(request)
        request[_NOTES] = Notes(self._is_strict, self._logged_names)
        current_notes.set(request[_NOTES])
        try:
            self._access.check_browser(request)
            if request.method == "OPTIONS":
                return _answer_preflight(request)
            return await route.handler(request)
        except Error as error:
            return _error_in_dialect(request, error)
        except web.HTTPNotFound:
            return _error_in_dialect(
                request, error_for("not_found", f"there is no route {request.path[:100]!r}")
            )
        except web.HTTPMethodNotAllowed as refusal:
            allowed = refusal.headers["Allow"]
            response = _error_in_dialect(
                request, error_for("method_not_allowed", f"this route takes {allowed}")
            )
            response.headers["Allow"] = allowed
            return response
        except ConnectionError:
            return _error_in_dialect(request, Unavailable("the connection was lost"))

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Add the request's notes to a response, and the CORS headers if its Origin is allowed."""
        response.headers.update(request.get(_NOTES, Notes()).headers())
        if origin := self._access.allowed_origin(request):
            response.headers.update(
                {
                    "Access-Control-Allow-Origin": origin,
                    "Access-Control-Expose-Headers": _EXPOSED_HEADERS,
                    "Vary": "Origin",
                }
            )


def _route_by_dialect(anthropic: Route, openai: Route) -> Route:
    """Return a route that runs `anthropic` if `speaks_anthropic(request)`, and else `openai`."""

    def route(request: web.Request, sender: HttpCaller) -> Awaitable[web.StreamResponse]:
        return (anthropic if speaks_anthropic(request) else openai)(request, sender)

    return route


def _error_in_dialect(request: web.Request, error: Error) -> web.Response:
    """Return an error's response in the format of the API that the request was for.

    That is Anthropic's if `speaks_anthropic` says so, Ollama's under /api/, and otherwise OpenAI's.
    """
    is_ollamas = route_of(request).path.startswith("/api/")
    write_body: ErrorWriter = ollama_error if is_ollamas else openai_error
    return error_response(error, anthropic_error if speaks_anthropic(request) else write_body)


def _answer_preflight(request: web.Request) -> web.Response:
    """Answer a browser's CORS preflight, allowing the routes' methods and any headers."""
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return web.Response(
        status=204,
        headers={
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked,
        },
    )
