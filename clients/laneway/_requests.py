"""Builds requests from a caller's arguments, and refuses bad ones by name before they are sent."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import msgpack
import msgspec

from laneway_abi.errors import InvalidRequest
from laneway_abi.options import Priority, validate
from laneway_abi.requests import Request

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `chat` and `send`. None is like leaving one out."""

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


R = TypeVar("R", bound=Request)
_ids = itertools.count(1)


def build(kind: type[R], options: Mapping[str, object] | None = None, **arguments: object) -> R:
    fields = {"id": next(_ids)} | {name: _plain(name, value) for name, value in arguments.items()}
    if options:
        fields["options"] = {
            name: _plain(name, value) for name, value in options.items() if value is not None
        }
    request: R = validate(fields, kind)
    return request


def unique_id() -> str:
    """Lets a daemon tell a request that is sent again from a new one."""
    return secrets.token_hex(16)


def _plain(name: str, value: object) -> Any:
    """Packing it here finds what the frame could not hold, while the field's name is known."""
    try:
        plain = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_unwrap)
        msgpack.packb(plain)
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{name}: it holds a lone surrogate, which is not valid text"
        ) from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"{name}: {error}") from None
    return plain


def _unwrap(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent")
