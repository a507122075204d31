"""The blocking client."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

from laneway._connection import DEFAULT_RECONNECT_S, Connection
from laneway._dial import SocketPath
from laneway._replies import Delta, Pending, Reply, Result, as_dicts
from laneway._requests import Messages, Options, Prompt, Upload, build, unique_id
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.records import Status


def connect(
    socket_path: SocketPath = None, *, wait_s: float = 0.0, reconnect_s: float = DEFAULT_RECONNECT_S
) -> "Client":
    """Connects to a daemon, waiting up to `wait_s` for one to listen.

    If the daemon dies, open requests wait up to `reconnect_s` for the next, and go on there.
    """
    return Client(Connection(socket_path, wait_s, reconnect_s))


def _wait(connection: Connection, pending: Pending, ready: Callable[[], object] = bool) -> None:
    gate = threading.Lock()
    gate.acquire()
    while not connection.is_ready(pending, ready, gate.release):
        gate.acquire()


def _call(connection: Connection, request: r.Request) -> Any:
    connection.submit(pending := Pending(request))
    try:
        _wait(connection, pending)
    finally:
        connection.cancel(pending)  # if the wait was interrupted
    return pending.answer()


class Stream:
    """A reply as it is made. Iterating gives its deltas, and leaving a `with` block cancels it."""

    def __init__(self, connection: Connection, request: r.StreamRequest) -> None:
        self._connection, self._reply = connection, Reply(request)
        connection.submit(self._reply)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if delta := self._next(with_logits=True):
            return delta
        raise StopIteration

    def result(self) -> Result:
        """Reads to the end if need be."""
        while self._next(with_logits=False):
            pass
        return self._reply.result()

    def cancel(self) -> None:
        """Stops the work. The result has what was made so far."""
        self._connection.cancel(self._reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _next(self, *, with_logits: bool) -> Delta | None:
        while True:
            _wait(self._connection, self._reply, lambda: self._reply.unread)
            if delta := self._connection.take(self._reply, with_logits=with_logits):
                return delta
            if self._reply.exhausted():
                return None


class Conversation:
    """A named chat that the daemon stores, private to this Unix user."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self.name = connection, name

    def send(self, message: str, **options: Unpack[Options]) -> Stream:
        """The turn is stored before its result arrives. A failed or cancelled one is not stored."""
        turn = build(r.Turn, options, conversation=self.name, turn_id=unique_id(), message=message)
        return Stream(self._connection, turn)

    def history(self) -> list[dict[str, str]]:
        request = build(r.GetHistory, conversation=self.name)
        return as_dicts(_call(self._connection, request).messages)

    def fork(self, name: str) -> "Conversation":
        _call(
            self._connection,
            build(r.ForkConversation, conversation=self.name, target=name, fork_id=unique_id()),
        )
        return Conversation(self._connection, name)

    def clear(self) -> None:
        """Forgets the turns, and keeps the system prompt."""
        _call(self._connection, build(r.ClearConversation, conversation=self.name))

    def delete(self) -> None:
        _call(self._connection, build(r.DeleteConversation, conversation=self.name))


class Client:
    """It carries many streams at once, and may be shared between threads."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Continues text or token ids as they are, with no chat template."""
        return Stream(self._connection, build(r.Generate, options, prompt=prompt))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        return Stream(self._connection, build(r.Chat, options, messages=messages))

    def score(
        self, prompt: Prompt, *, model: str | None = None, priority: Priority = "normal"
    ) -> list[float]:
        """The log-probability of each token after the first."""
        request = build(r.Score, prompt=prompt, model=model, priority=priority)
        return list(_call(self._connection, request).logprobs)

    def tokenize(self, text: str, *, model: str | None = None) -> list[int]:
        """The tokens that `generate` would make of it."""
        return list(_call(self._connection, build(r.Tokenize, text=text, model=model)).tokens)

    def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        return str(_call(self._connection, build(r.Detokenize, tokens=tokens, model=model)).text)

    def upload_controller(self, wasm: bytes) -> str:
        """Checks and stores a WebAssembly module, and gives the id for the option `controller`."""
        upload = Upload(wasm)
        while piece := upload.next_piece():
            upload.received = _call(self._connection, piece).received
        return upload.id

    def status(self) -> Status:
        status: Status = _call(self._connection, build(r.GetStatus)).status
        return status

    def conversation(self, name: str, *, system: str | None = None) -> Conversation:
        """Opens or creates it. A `system` prompt replaces the stored one."""
        _call(self._connection, build(r.OpenConversation, conversation=name, system=system))
        return Conversation(self._connection, name)

    def conversations(self) -> list[str]:
        """The names of this user's conversations."""
        return list(_call(self._connection, build(r.ListConversations)).names)

    def close(self) -> None:
        """Cancels every open request."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
