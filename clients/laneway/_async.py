"""The asyncio client. It mirrors the blocking one, whose docstrings apply."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

from laneway._connection import DEFAULT_RECONNECT_S, Connection
from laneway._dial import SocketPath
from laneway._replies import Delta, Pending, Reply, Result, as_dicts
from laneway._requests import Messages, Options, Prompt, Upload, build, unique_id
from laneway_abi.errors import Error
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.records import Status


class _Connecting:
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def __await__(self) -> Generator[Any, None, "AsyncClient"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "AsyncClient":
        self._client = AsyncClient(await asyncio.to_thread(self._connect))
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect_async(
    socket_path: SocketPath = None, *, wait_s: float = 0.0, reconnect_s: float = DEFAULT_RECONNECT_S
) -> _Connecting:
    """Use it in `async with`, or await it."""
    return _Connecting(lambda: Connection(socket_path, wait_s, reconnect_s))


async def _wait(
    connection: Connection, pending: Pending, ready: Callable[[], object] = bool
) -> None:
    loop, news = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(news.set)

    while not connection.is_ready(pending, ready, wake):
        await news.wait()
        news.clear()


async def _call(connection: Connection, request: r.Request) -> Any:
    connection.submit(pending := Pending(request))
    try:
        await _wait(connection, pending)
    finally:
        connection.cancel(pending)  # if this task was cancelled
    return pending.answer()


class _Done:
    """For what happens at once, and may be awaited all the same."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


class AsyncStream:
    """Awaiting it is optional: that waits until the daemon has accepted or refused the request."""

    def __init__(self, connection: Connection, request: r.StreamRequest) -> None:
        self._connection, self._reply = connection, Reply(request)
        connection.submit(self._reply)

    def __await__(self) -> Generator[Any, None, Self]:
        yield from _wait(self._connection, self._reply, lambda: self._reply.ticket).__await__()
        if isinstance(self._reply.outcome, Error) and not self._reply.ticket:
            raise self._reply.outcome
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if delta := await self._next(with_logits=True):
            return delta
        raise StopAsyncIteration

    async def result(self) -> Result:
        while await self._next(with_logits=False):
            pass
        return self._reply.result()

    def cancel(self) -> _Done:
        self._connection.cancel(self._reply)
        return _Done()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def _next(self, *, with_logits: bool) -> Delta | None:
        while True:
            await _wait(self._connection, self._reply, lambda: self._reply.unread)
            if delta := self._connection.take(self._reply, with_logits=with_logits):
                return delta
            if self._reply.exhausted():
                return None


class AsyncConversation:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self.name = connection, name

    def send(self, message: str, **options: Unpack[Options]) -> AsyncStream:
        turn = build(r.Turn, options, conversation=self.name, turn_id=unique_id(), message=message)
        return AsyncStream(self._connection, turn)

    async def history(self) -> list[dict[str, str]]:
        request = build(r.GetHistory, conversation=self.name)
        return as_dicts((await _call(self._connection, request)).messages)

    async def fork(self, name: str) -> "AsyncConversation":
        request = build(
            r.ForkConversation, conversation=self.name, target=name, fork_id=unique_id()
        )
        await _call(self._connection, request)
        return AsyncConversation(self._connection, name)

    async def clear(self) -> None:
        await _call(self._connection, build(r.ClearConversation, conversation=self.name))

    async def delete(self) -> None:
        await _call(self._connection, build(r.DeleteConversation, conversation=self.name))


class AsyncClient:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._connection, build(r.Generate, options, prompt=prompt))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._connection, build(r.Chat, options, messages=messages))

    async def score(
        self, prompt: Prompt, *, model: str | None = None, priority: Priority = "normal"
    ) -> list[float]:
        request = build(r.Score, prompt=prompt, model=model, priority=priority)
        return list((await _call(self._connection, request)).logprobs)

    async def tokenize(self, text: str, *, model: str | None = None) -> list[int]:
        request = build(r.Tokenize, text=text, model=model)
        return list((await _call(self._connection, request)).tokens)

    async def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        request = build(r.Detokenize, tokens=tokens, model=model)
        return str((await _call(self._connection, request)).text)

    async def upload_controller(self, wasm: bytes) -> str:
        upload = Upload(wasm)
        while piece := upload.next_piece():
            upload.received = (await _call(self._connection, piece)).received
        return upload.id

    async def status(self) -> Status:
        status: Status = (await _call(self._connection, build(r.GetStatus))).status
        return status

    async def conversation(self, name: str, *, system: str | None = None) -> AsyncConversation:
        await _call(self._connection, build(r.OpenConversation, conversation=name, system=system))
        return AsyncConversation(self._connection, name)

    async def conversations(self) -> list[str]:
        return list((await _call(self._connection, build(r.ListConversations))).names)

    async def close(self) -> None:
        self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
