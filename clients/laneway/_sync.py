"""The blocking client is one of two thin interfaces to a `Connection`."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack

from laneway._connection import DEFAULT_RECONNECT_S, Connection
from laneway._dial import SocketPath
from laneway._inputs import FloatArray, embed_requests, join_hits, join_vectors, rerank_requests
from laneway._replies import Delta, PendingRequest, PendingStream, Result, as_dicts
from laneway._requests import Messages, Options, Prompt, Upload, build_request, unique_id
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.options import Priority
from laneway_abi.protocol.records import Hit, ModelSummary, Status


def connect(
    socket_path: SocketPath = None, *, wait_s: float = 0.0, reconnect_s: float = DEFAULT_RECONNECT_S
) -> "Client":
    """Connect to a Laneway daemon, and return a `Client`, which a `with` block closes.

    Without `socket_path`, it tries `LANEWAY_SOCKET`, or else this user's daemon and then the
    system's. It waits up to `wait_s` seconds for one to listen, and then raises `Unavailable`.

    If the daemon dies, open requests wait up to `reconnect_s` seconds for the next, and go on there
    with nothing repeated or lost.
    """
    return Client(Connection(socket_path, wait_s, reconnect_s))


def wait_until(
    connection: Connection, pending: PendingRequest, ready: Callable[[], object] = bool
) -> None:
    """Block until a request has ended or `ready()` holds. By default, wait for its end."""
    gate = threading.Lock()
    gate.acquire()
    while not connection.check_or_watch(pending, ready, gate.release):
        gate.acquire()


def _send_and_wait(connection: Connection, request: r.Request) -> Any:
    """Send a request that has one answer, and return that answer or raise its error."""
    connection.submit(pending := PendingRequest(request))
    try:
        wait_until(connection, pending)
    finally:
        connection.cancel(pending)  # if the wait was interrupted
    return pending.answer()


class Stream:
    """A stream is a reply being generated. Iterating yields each new part of it as a `Delta`.

    `result()` gives the whole reply, and leaving a `with` block cancels what is unfinished. If the
    request fails, reading raises a `laneway.Error` after the deltas that came before.
    """

    def __init__(self, connection: Connection, request: r.StreamRequest) -> None:
        self._connection, self._reply = connection, PendingStream(request)
        connection.submit(self._reply)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if delta := self._next_delta(with_logits=True):
            return delta
        raise StopIteration

    def result(self) -> Result:
        """Wait for the reply to end, and return all of it, with its finish reason and usage.

        Deltas that were not yet read are consumed. If the request failed, this raises its
        `laneway.Error`.
        """
        while self._next_delta(with_logits=False):
            pass
        return self._reply.result()

    def cancel(self) -> None:
        """Ask the daemon to stop generating. `result()` then gives what was made so far.

        This does nothing if the reply has ended.
        """
        self._connection.cancel(self._reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _next_delta(self, *, with_logits: bool) -> Delta | None:
        """Wait for the next `Delta` and return it, or return None at the end of the reply.

        If the request failed, its error is raised in place of that None.
        """
        while True:
            wait_until(self._connection, self._reply, lambda: self._reply.unread)
            if delta := self._connection.take_delta(self._reply, with_logits=with_logits):
                return delta
            if self._reply.exhausted():
                return None


class Conversation:
    """A conversation is a named chat that the daemon stores, private to this Unix user.

    It outlasts the client and the daemon. Get one from `Client.conversation`.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self.name = connection, name

    def send(self, message: str, **options: Unpack[Options]) -> Stream:
        """Send the user's next message, and return the stream of the reply.

        The message and its reply are stored before the result arrives. A turn that fails or is
        cancelled is not stored. The options are those of `Client.chat`, except `logits`,
        `prompt_logprobs`, `tools` and `controller`.
        """
        turn = build_request(
            r.Turn, options, conversation=self.name, turn_id=unique_id(), message=message
        )
        return Stream(self._connection, turn)

    def history(self) -> list[dict[str, str]]:
        """Return the stored messages in order, each with a `role` and a `content`.

        The system prompt comes first, if there is one.
        """
        request = build_request(r.GetHistory, conversation=self.name)
        return as_dicts(_send_and_wait(self._connection, request).messages)

    def fork(self, name: str) -> "Conversation":
        """Copy this conversation to a new one called `name`, and return the copy.

        It raises `InvalidRequest` if that name is taken.
        """
        _send_and_wait(
            self._connection,
            build_request(
                r.ForkConversation, conversation=self.name, target=name, fork_id=unique_id()
            ),
        )
        return Conversation(self._connection, name)

    def clear(self) -> None:
        """Delete this conversation's turns, and keep its system prompt."""
        _send_and_wait(self._connection, build_request(r.ClearConversation, conversation=self.name))

    def delete(self) -> None:
        """Delete this conversation, with its turns and its system prompt."""
        _send_and_wait(
            self._connection, build_request(r.DeleteConversation, conversation=self.name)
        )


class Client:
    """A client sends requests to a Laneway daemon. Get one from `laneway.connect`.

    It carries many streams at once, and may be shared between threads, but not across a fork. Where
    the daemon serves several models, a request names one with `model`, or else goes to the only one
    of its kind.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def generate(
        self, prompt: Prompt, *, suffix: str | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Continue text or token ids as they are, with no chat template, and return the stream.

        With a `suffix`, a model for code fills in what lies between the prompt and that.

        The options, such as `max_tokens`, `temperature`, `seed`, `stop` and `priority`, are keyword
        arguments. An error that only the daemon can find is raised when the stream is read.
        """
        return Stream(
            self._connection, build_request(r.Generate, options, prompt=prompt, suffix=suffix)
        )

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        """Answer messages by way of the model's chat template, and return the stream.

        A message is like `{"role": "user", "content": "Hello"}`. The daemon stores none of them;
        for that, see `conversation`.

        The options, such as `max_tokens`, `temperature`, `seed`, `stop` and `priority`, are keyword
        arguments. An error that only the daemon can find is raised when the stream is read.
        """
        return Stream(self._connection, build_request(r.Chat, options, messages=messages))

    def score(
        self, prompt: Prompt, *, model: str | None = None, priority: Priority = "normal"
    ) -> list[float]:
        """Return the log-probability of each of the prompt's tokens after the first."""
        request = build_request(r.Score, prompt=prompt, model=model, priority=priority)
        return list(_send_and_wait(self._connection, request).logprobs)

    def embed(
        self,
        texts: Iterable[Prompt],
        *,
        model: str | None = None,
        priority: Priority = "normal",
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        normalize: bool | None = None,
    ) -> FloatArray:
        """Return a float32 array with the vector of each text, from an embedding model.

        `prompt` names one of the model's own prompts, such as "query", to put before each text.
        `dimensions` keeps only that many. `normalize` gives each vector a length of 1, and by
        default does as the model's checkpoint says. A text over the model's length raises
        `ContextExceeded`, unless `truncate` is set.
        """
        requests = embed_requests(
            texts,
            model=model,
            priority=priority,
            prompt=prompt,
            dimensions=dimensions,
            truncate=truncate,
            normalize=normalize,
        )
        return join_vectors([_send_and_wait(self._connection, each) for each in requests])

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        priority: Priority = "normal",
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[Hit]:
        """Score each document against a query with a reranker, and return the best first.

        `top_n` keeps only that many. A query and a document that together are over the model's
        length raise `ContextExceeded`, unless `truncate` is set.
        """
        requests = rerank_requests(
            documents, query=query, model=model, priority=priority, top_n=top_n, truncate=truncate
        )
        return join_hits([_send_and_wait(self._connection, each) for each in requests], top_n)

    def models(self) -> list[ModelSummary]:
        """Describe each model that the daemon serves, as `laneway list` does, and load none."""
        return list((_send_and_wait(self._connection, build_request(r.ListModels))).models)

    def tokenize(self, text: str, *, model: str | None = None) -> list[int]:
        """Return the token ids that `generate` would make of this text."""
        return list(
            _send_and_wait(
                self._connection, build_request(r.Tokenize, text=text, model=model)
            ).tokens
        )

    def detokenize(self, tokens: Sequence[int], *, model: str | None = None) -> str:
        """Return the text of these token ids, with the markers of any control tokens."""
        return str(
            _send_and_wait(
                self._connection, build_request(r.Detokenize, tokens=tokens, model=model)
            ).text
        )

    def upload_controller(self, wasm: bytes) -> str:
        """Have the daemon check and store a WebAssembly module, and return its id.

        Give the id as the option `controller`, and the module then guides that reply.
        """
        upload = Upload(wasm)
        while piece := upload.next_piece():
            upload.received = _send_and_wait(self._connection, piece).received
        return upload.id

    def status(self) -> Status:
        """Return the daemon's present state: its readiness, models, workers, lanes and totals."""
        status: Status = _send_and_wait(self._connection, build_request(r.GetStatus)).status
        return status

    def conversation(self, name: str, *, system: str | None = None) -> Conversation:
        """Open the stored conversation called `name`, or create it if there is none.

        A `system` prompt replaces the stored one, and None leaves it as it is.
        """
        _send_and_wait(
            self._connection, build_request(r.OpenConversation, conversation=name, system=system)
        )
        return Conversation(self._connection, name)

    def conversations(self) -> list[str]:
        """Return the names of this Unix user's stored conversations, sorted."""
        return list(_send_and_wait(self._connection, build_request(r.ListConversations)).names)

    def close(self) -> None:
        """Cancel every open request, and disconnect for good."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
