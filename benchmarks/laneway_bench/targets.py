"""The servers under test, each behind the same call: a prompt of token ids in, token times out."""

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
    pass


class BadRequest(BenchError):
    """An HTTP server refused a request as invalid."""


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    reply_tokens: int
    seed: int
    priority: Priority = "normal"
    temperature: float = 0.8
    top_k: int = 40


@dataclass
class Trace:
    """When a request was due, and when each piece of its reply came."""

    due_s: float = field(default_factory=time.perf_counter)
    times_s: list[float] = field(default_factory=list)
    tokens: int = 0
    cached_tokens: int = 0

    @property
    def first_token_s(self) -> float:
        return self.times_s[0] - self.due_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times_s)]

    @property
    def decode_rate(self) -> float:
        return (self.tokens - 1) / (self.times_s[-1] - self.times_s[0])


class Target(Protocol):
    async def complete(self, ask: Ask, trace: Trace) -> None:
        """Fills in the trace as the reply arrives."""


class SocketTarget:
    def __init__(self, client: laneway.AsyncClient) -> None:
        self.client = client

    async def complete(self, ask: Ask, trace: Trace) -> None:
        async with self.client.generate(
            ask.prompt,
            max_tokens=ask.reply_tokens,
            ignore_eos=True,
            temperature=ask.temperature,
            top_k=ask.top_k,
            seed=ask.seed,
            priority=ask.priority,
        ) as stream:
            async for _ in stream:
                trace.times_s.append(time.perf_counter())
            usage = (await stream.result()).usage
        trace.tokens, trace.cached_tokens = usage.generated_tokens, usage.cached_tokens


class HttpTarget:
    """Any server with OpenAI's /v1/completions that takes token ids and `ignore_eos`."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._model = session, model
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1/completions"

    async def complete(self, ask: Ask, trace: Trace) -> None:
        body = {
            "model": self._model,
            "prompt": ask.prompt,
            "max_tokens": ask.reply_tokens,
            "ignore_eos": True,
            "temperature": ask.temperature,
            "top_k": ask.top_k,
            "top_p": 1.0,  # servers' defaults differ
            "min_p": 0.0,
            "seed": ask.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"x-laneway-priority": ask.priority}
        async with self._session.post(self._url, json=body, headers=headers) as response:
            if response.status != 200:
                raise (BadRequest if response.status == 400 else BenchError)(
                    f"{self._url} answered {response.status}: {(await response.text())[:300]}"
                )
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self._record(line, trace)

    def _record(self, line: bytes, trace: Trace) -> None:
        now_s, event = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise BenchError(f"{self._url} failed: {event['error']}")
        for choice in event.get("choices") or ():
            if choice.get("text") or not choice.get("finish_reason") or not trace.times_s:
                trace.times_s.append(now_s)  # some servers send the end as an event of its own
        if usage := event.get("usage"):
            trace.tokens = usage["completion_tokens"]
            trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


@asynccontextmanager
async def open_target(address: str, model: str, api_key: str | None) -> AsyncIterator[Target]:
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
