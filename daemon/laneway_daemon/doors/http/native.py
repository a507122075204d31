"""Laneway's own routes serve health, metrics and the tokenizer."""

from collections.abc import Sequence

from aiohttp import web
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Text, Tokens, Vocabulary
from laneway_abi.protocol.requests import Detokenize, GetVocabulary, Tokenize, TokenList
from laneway_daemon.doors.http.access import HttpCaller
from laneway_daemon.doors.http.relay import Relay, json_response
from laneway_daemon.doors.http.translation.fields import read_fields


class _TokenizeBody(Struct):
    """This is the JSON body of POST /tokenize. Its switches are llama-server's."""

    model: str
    text: str
    add_special: bool = True
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeBody(Struct):
    """This is the JSON body of POST /detokenize."""

    model: str
    tokens: TokenList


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
        body = read_fields({"text": fields.pop(names.pop())} | fields, _TokenizeBody)
        call = Tokenize(0, body.text, body.model, body.add_special, body.parse_special)
        ids = (await self._relay.call(sender, call, Tokens)).tokens
        tokens: Sequence[object] = ids
        if body.with_pieces:
            spelt = (
                await self._relay.call(sender, GetVocabulary(0, body.model), Vocabulary)
            ).spellings
            tokens = [
                {"id": token, "piece": _as_piece(b"".join(spelt[token : token + 1]))}
                for token in ids
            ]
        return json_response({"tokens": tokens, "count": len(tokens)})

    async def detokenize(self, request: web.Request, sender: HttpCaller) -> web.StreamResponse:
        """Answer POST /detokenize with the text of some tokens."""
        body = read_fields(await self._relay.read(request), _DetokenizeBody)
        answer = await self._relay.call(sender, Detokenize(0, body.tokens, body.model), Text)
        return web.json_response({"text": answer.text, "content": answer.text})


def _as_piece(spelling: bytes) -> str | list[int]:
    """Return a token's bytes as llama-server gives them: as text, or else as a list."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
