"""Each field of a body is read, accepted unread, ignored or refused."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from laneway_abi.errors import Error, InvalidRequest, Unsupported, error_for
from laneway_abi.protocol.options import MAX_LOGPROBS, unsupported_option, validate
from laneway_daemon.doors.http.translation.notes import ignore, is_strict

Json = dict[str, Any]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
S = TypeVar("S", bound=Struct)

_OTHER_VALUE = re.compile(r": Invalid (?:enum )?value ('.*')\Z")  # in msgspec's words


def read_fields(
    fields: Json,
    kind: type[S],
    accepted: Collection[str] = (),
    neutral: Mapping[str, Sequence[object]] = {},
    *,
    at: str = "",
) -> S:
    """Convert a JSON body's fields to the struct `kind`, and ignore those that are unknown.

    Fields in `accepted` are read elsewhere, or never matter. Those in `neutral` are known and
    cannot be honoured, so they are refused unless their value is listed as changing nothing.
    `at` is the path of a nested object, with its final dot.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    known = {*kind.__struct_fields__, *accepted}
    for name, value in given.items():
        if name in known or value in neutral.get(name, ()):
            continue
        if name in neutral or is_strict():
            raise unsupported_option(at + name, [at + each for each in known])
        ignore(at + name)
    return convert_fields(given, kind, at=at)


def with_whole_numbers(fields: Json) -> Json:
    """Return an object's fields with each value such as 100.0 as an integer."""
    return {
        name: int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**63
        else value
        for name, value in fields.items()
    }


def convert_fields(fields: Json, kind: type[S], *, at: str = "") -> S:
    """Convert JSON fields to the struct `kind`, or raise InvalidRequest that names the bad field.

    `at` is the enclosing object's path with its final dot, such as "options.". An unknown value of
    a field named "type", such as "image", raises Unsupported, since the API may well allow it.
    """
    try:
        checked: S = validate(fields, kind)
    except InvalidRequest as error:
        field, other = error.field, _OTHER_VALUE.search(str(error))
        if not field:
            raise (InvalidRequest.of_field(at[:-1], str(error)) if at else error) from None
        if other and field.rpartition(".")[2] == "type":
            raise Unsupported.of_field(at + field, f"{other[1]} is not supported") from None
        raise InvalidRequest(f"{at}{error}", field=at + field) from None
    return checked


def logprobs_option(logprobs: bool, top_logprobs: int) -> int | None:
    """Return the option `logprobs`: how many top alternatives to list, or None for no logprobs.

    Raise InvalidRequest if `top_logprobs` is above 0 while `logprobs` is false.
    """
    if top_logprobs and not logprobs:
        raise InvalidRequest.of_field("top_logprobs", "it needs logprobs to be true")
    return top_logprobs if logprobs else None


@contextmanager
def rename_error_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Re-raise an Error from the `with` block under the HTTP API's name for the field at fault.

    `names` maps Laneway's field names to the API's. Any other error passes unchanged.
    """
    try:
        yield
    except Error as error:
        ours, bracket, rest = (error.field or "").partition("[")
        if ours not in names:
            raise
        message = str(error)
        if message.startswith(ours):
            message = names[ours] + message.removeprefix(ours)
        raise error_for(error.code, message, names[ours] + bracket + rest) from None
