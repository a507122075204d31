"""Requests are built from a caller's arguments, and bad ones are refused before they are sent."""

import datetime
import hashlib
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.options import Priority, to_sendable, validate
from laneway_abi.protocol.requests import Request, UploadController

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """This type lists the keyword arguments of `generate`, `chat` and `Conversation.send`.

    Giving None is like leaving one out.
    """

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    samplers: Sequence[Mapping[str, Any]] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    ignore_eos: bool | None
    priority: Priority | None
    buffer_tokens: int | None
    logits: bool | None
    logprobs: int | None
    prompt_logprobs: bool | None
    branch: int | None
    think: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    controller: str | None
    controller_arg: Any
    date: datetime.date | str | None
    keep_alive: float | None
    typical_p: float | None
    penalty_window: int | None
    reasoning_budget: int | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    truncate: bool | None
    truncate_to: int | None


_PIECE_BYTES = 2**20

R = TypeVar("R", bound=Request)
_ids = itertools.count(1)


def build_request(
    kind: type[R], options: Mapping[str, object] | None = None, **arguments: object
) -> R:
    """Return a request of this `kind` with a new id, or raise an error that names the bad field."""
    fields = {"id": next(_ids)} | {
        name: to_sendable(name, value) for name, value in arguments.items()
    }
    if options:
        fields["options"] = {
            name: to_sendable(name, value) for name, value in options.items() if value is not None
        }
    request: R = validate(fields, kind)
    return request


def unique_id() -> str:
    """Return a random id, by which a daemon tells a request that is sent again from a new one."""
    return secrets.token_hex(16)


class Upload:
    """This splits a controller's WebAssembly module into `UploadController` requests.

    The caller sets `received` from each answer. Since the daemon thus says where to go on, an
    upload survives the daemon's restart.
    """

    def __init__(self, wasm: bytes) -> None:
        if not isinstance(wasm, bytes | bytearray | memoryview):
            raise InvalidRequest.of_field(
                "controller", f"give the module's bytes, not a {type(wasm).__name__}"
            )
        self._wasm = bytes(wasm)
        self.id = hashlib.sha256(self._wasm).hexdigest()
        self.received: int | None = None

    def next_piece(self) -> UploadController | None:
        """Return the request that uploads the bytes after `received`, or None if none are left."""
        if self.received == len(self._wasm):
            return None
        offset = self.received or 0
        data = self._wasm[offset : offset + _PIECE_BYTES]
        return UploadController(next(_ids), self.id, len(self._wasm), offset, data)
