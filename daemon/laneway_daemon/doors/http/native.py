"""Laneway's own routes serve health, metrics and the tokenizer."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Text, Tokens
from laneway_abi.protocol.options import validate
from laneway_abi.protocol.requests import Detokenize, Tokenize
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.relay import Relay


class NativeRoutes:
    """These handlers serve Laneway's own routes: /health, /metrics, /tokenize and /detokenize."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._backend = relay, relay.backend

    async def health(self, request: web.Request) -> web.StreamResponse:
        """Answer GET /health with 200 if the daemon can serve, and with 503 if not.

        The route needs no key, so it gives no reason, which might name files.
        """
        ready = (await self._backend.status()).ready
        return web.json_response(
            {"status": "ok" if ready else "unavailable"}, status=200 if ready else 503
        )

    async def metrics(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer GET /metrics in Prometheus's text format."""
        return web.Response(
            body=await self._backend.render_metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def tokenize(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /tokenize with a text's tokens."""
        fields = await self._relay.read(request)
        names = fields.keys() & {"text", "content", "prompt"}  # as other servers name it
        if len(names) != 1:
            raise InvalidRequest.of_field("text", "give the text once, as text, content or prompt")
        text = fields.pop(names.pop())
        call = validate(fields | {"id": 0, "text": text}, Tokenize)
        answer = await self._relay.call(sender, call, Tokens)
        return web.json_response({"tokens": answer.tokens, "count": len(answer.tokens)})

    async def detokenize(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /detokenize with the text of some tokens."""
        call = validate(await self._relay.read(request) | {"id": 0}, Detokenize)
        answer = await self._relay.call(sender, call, Text)
        return web.json_response({"text": answer.text, "content": answer.text})
