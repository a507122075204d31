"""A request's `input` is completed from the stored responses to which it refers."""

import re
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.json import encode

from laneway_abi.errors import ContextExceeded, InvalidRequest, error_for
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_abi.protocol.requests import MAX_MESSAGES
from laneway_daemon.doors.http.translation.fields import Json, convert_fields
from laneway_daemon.store.responses import ResponseStore

KEY_CHARACTERS = 24  # a response's id, and each of its items', has the same random key
_ITEM_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{KEY_CHARACTERS}}})\d+")
_GONE = "is not stored; it may have expired, or be another key's"


class _References(Struct):
    """These are the fields of a body that may refer to stored responses."""

    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = []
    previous_response_id: str | None = None


async def whole_input(fields: Json, store: ResponseStore, owner: str) -> list[Json]:
    """Return all of a request's input items: those of the previous response, and then its own.

    The previous response gives its input and its output, but not its instructions.
    """
    body = convert_fields(fields, _References)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    earlier: list[Json] = []
    if body.previous_response_id:
        if not (previous := await store.get(owner, body.previous_response_id)):
            message = f"previous_response_id: {body.previous_response_id[:80]!r} {_GONE}"
            raise error_for("previous_response_not_found", message, "previous_response_id")
        earlier = [*previous.input, *previous.response["output"]]
    outputs: dict[str, dict[str, Json]] = {}
    own, size = [], len(encode(earlier))
    for index, item in enumerate(items):
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            name = str(item.get("id"))
            if (key := found[1] if (found := _ITEM_ID.fullmatch(name)) else "") not in outputs:
                stored = await store.get(owner, f"resp_{key}")
                outputs[key] = {it["id"]: it for it in stored.response["output"]} if stored else {}
            if name not in outputs[key]:
                raise InvalidRequest.of_field(f"input[{index}].id", f"{name[:80]!r} {_GONE}")
            item = outputs[key][name]
        own.append(item)
        if (size := size + len(encode(item))) > 2 * REQUEST_LIMIT_BYTES:
            raise ContextExceeded(
                f"its history is over the limit of {2 * REQUEST_LIMIT_BYTES:,} bytes"
            )
    return earlier + own
