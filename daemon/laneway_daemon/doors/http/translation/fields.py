"""Sorts a body's fields into those that are read, those that pass, and those that are refused."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from laneway_abi.errors import Error, InvalidRequest, Unsupported, error_for
from laneway_abi.protocol.options import MAX_LOGPROBS, unsupported_option, validate

Json = dict[str, Any]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
S = TypeVar("S", bound=Struct)

SAMPLING = frozenset(
    {
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "logit_bias",
        "seed",
        "ignore_eos",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    }
)
_OTHER_TYPE = re.compile(r"(\S*\btype): Invalid (?:enum )?value ('.*')")


def read(
    fields: Json,
    kind: type[S],
    passing: Collection[str] = (),
    neutral: Mapping[str, Sequence[object]] = {},
    *,
    at: str = "",
) -> S:
    """A field that is not the kind's must be null, pass, or have a value that changes nothing.

    `at` is the path of a nested object, with its final dot.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    known = {*kind.__struct_fields__, *passing}
    for name, value in given.items():
        if name not in known and value not in neutral.get(name, ()):
            raise unsupported_option(at + name, [at + each for each in known])
    return typed(given, kind, at=at)


def typed(fields: Json, kind: type[S], *, at: str = "") -> S:
    """An unknown `type` is some feature of the API, such as an image, and not a mistake."""
    try:
        checked: S = validate(fields, kind)
    except InvalidRequest as error:
        if other := _OTHER_TYPE.fullmatch(str(error)):
            raise Unsupported(f"{at}{other[1]}: {other[2]} is not supported") from None
        path = f"{at[:-1]}: " if at and str(error).startswith("Object missing") else at
        raise InvalidRequest(f"{path}{error}") from None
    return checked


def sampling(fields: Json) -> Json:
    """The options that every dialect takes under the socket's names."""
    options = {name: fields[name] for name in SAMPLING if fields.get(name) is not None}
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
        options["logit_bias"] = {
            int(key) if key.isdecimal() and len(key) < 20 else key: bias[key] for key in bias
        }
    if type(seed := options.get("seed")) is int and seed < 0:  # the APIs' seeds are signed
        options["seed"] = seed + 2**63
    if options.get("top_k") == -1:  # how some clients turn it off
        options["top_k"] = 0
    return options


def top_count(logprobs: bool, top_logprobs: int) -> int | None:
    """The option `logprobs`, from the APIs' switch and count."""
    if top_logprobs and not logprobs:
        raise InvalidRequest("top_logprobs: it needs logprobs to be true")
    return top_logprobs if logprobs else None


@contextmanager
def known_as(names: Mapping[str, str]) -> Iterator[None]:
    """A refusal opens with the socket's name for a field. This puts the client's in its place."""
    try:
        yield
    except Error as error:
        message = re.sub(r"^\w+(?=[:\[])", lambda name: names.get(name[0], name[0]), str(error))
        raise error_for(error.code, message) from None
