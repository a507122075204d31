"""A target is a server under test. Each takes a prompt of token ids, and has its reply timed."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import aiohttp

import laneway
from laneway_abi.protocol.options import Priority


class BenchError(Exception):
    """A server under test failed, or gave a reply that cannot be compared fairly."""


class BadRequest(BenchError):
    """An HTTP server under test refused a request with status 400."""


@dataclass(frozen=True)
class BenchRequest:
    """This asks a server under test for exactly `reply_tokens` tokens after a prompt of token ids.

    `Trial.make_request` makes it, and each `Target` sends it in its own protocol.
    """

    prompt: list[int]
    reply_tokens: int
    seed: int
    priority: Priority = "normal"
    temperature: float = 0.8
    top_k: int = 40


@dataclass
class Timing:
    """This records when a request was due to be sent, and when each event of its reply arrived.

    `Target.complete` fills it in, with the server's counts of generated and cached tokens. Times
    are from `time.perf_counter`.
    """

    due_s: float = field(default_factory=time.perf_counter)
    times_s: list[float] = field(default_factory=list)
    tokens: int = 0
    cached_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        """Return the seconds from when the request was due to be sent to its first token."""
        return self.times_s[0] - self.due_s

    @property
    def gaps_s(self) -> list[float]:
        """Return the seconds between each streamed event of the reply and the next."""
        return [later - earlier for earlier, later in pairwise(self.times_s)]

    @property
    def decode_rate(self) -> float:
        """Return the tokens per second after the first token."""
        return (self.tokens - 1) / (self.times_s[-1] - self.times_s[0])


class Target(Protocol):
    """This is the interface to a server under test, which is a `SocketTarget` or `HttpTarget`."""

    async def complete(self, request: BenchRequest, timing: Timing) -> None:
        """Send a request, and fill in `timing` as the reply arrives."""

    async def embed(self, texts: list[str], priority: Priority) -> int:
        """Have the texts embedded, and return how many vectors came back."""


class SocketTarget:
    """This `Target` times requests to a Laneway daemon over its Unix socket."""

    def __init__(self, client: laneway.AsyncClient) -> None:
        self.client = client

    async def complete(self, request: BenchRequest, timing: Timing) -> None:
        """Send a request, and fill in `timing` as the reply arrives."""
        async with self.client.generate(
            request.prompt,
            max_tokens=request.reply_tokens,
            ignore_eos=True,
            temperature=request.temperature,
            top_k=request.top_k,
            seed=request.seed,
            priority=request.priority,
        ) as stream:
            async for _ in stream:
                timing.times_s.append(time.perf_counter())
            usage = (await stream.result()).usage
        timing.tokens, timing.cached_tokens = usage.generated_tokens, usage.cached_tokens

    async def embed(self, texts: list[str], priority: Priority) -> int:
        """Have the texts embedded, and return how many vectors came back."""
        return len(await self.client.embed(texts, priority=priority))


class HttpTarget:
    """This `Target` times requests to any server's OpenAI-style completions and embeddings.

    The server must take a prompt of token ids, and `ignore_eos`.
    """

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._model = session, model
        self._api = url.rstrip("/").removesuffix("/v1") + "/v1"

    async def complete(self, request: BenchRequest, timing: Timing) -> None:
        """Post a request to `/v1/completions`, and fill in `timing` as the reply streams.

        It raises `BadRequest` for status 400, and `BenchError` for any other error from the server.
        """
        body = {
            "model": self._model,
            "prompt": request.prompt,
            "max_tokens": request.reply_tokens,
            "ignore_eos": True,
            "temperature": request.temperature,
            "top_k": request.top_k,
            "top_p": 1.0,  # servers' defaults differ
            "min_p": 0.0,
            "seed": request.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._post("completions", body, request.priority) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self._record_event(line, timing)

    async def embed(self, texts: list[str], priority: Priority) -> int:
        """Post the texts to `/v1/embeddings`, and return how many vectors came back."""
        body = {"model": self._model, "input": texts, "encoding_format": "base64"}
        async with self._post("embeddings", body, priority) as response:
            return len((await response.json())["data"])

    @asynccontextmanager
    async def _post(
        self, route: str, body: object, priority: Priority
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Post a body of JSON and yield the response, or raise for any status but 200."""
        url, headers = f"{self._api}/{route}", {"x-laneway-priority": priority}
        async with self._session.post(url, json=body, headers=headers) as response:
            if response.status != 200:
                raise (BadRequest if response.status == 400 else BenchError)(
                    f"{url} answered {response.status}: {(await response.text())[:300]}"
                )
            yield response

    def _record_event(self, line: bytes, timing: Timing) -> None:
        """Add a server-sent event's arrival time or token counts to `timing`.

        It raises `BenchError` if the event reports an error.
        """
        now_s, event = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise BenchError(f"{self._api}/completions failed: {event['error']}")
        for choice in event.get("choices") or ():
            if choice.get("text") or not choice.get("finish_reason") or not timing.times_s:
                timing.times_s.append(now_s)  # some servers send the end as an event of its own
        if usage := event.get("usage"):
            timing.tokens = usage["completion_tokens"]
            timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get(
                "cached_tokens", 0
            )


@asynccontextmanager
async def open_target(address: str, model: str, api_key: str | None) -> AsyncIterator[Target]:
    """Yield an `HttpTarget` for a URL, or else a `SocketTarget` for a path, and then disconnect."""
    if not address.startswith(("http://", "https://")):
        async with laneway.connect_async(address) as client:
            yield SocketTarget(client)
        return
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=3600),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
    ) as session:
        yield HttpTarget(session, address, model)
