"""A request's JSON body is read within limits of size, nesting and time."""

import asyncio
import json
import re
from typing import Any

import numpy as np
from aiohttp import web

from laneway_abi.errors import InvalidRequest, error_for
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_abi.protocol.options import to_sendable

MAX_NESTING = 64
_BODY_TIMEOUT_S = 30
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)  # never fails, so it never backtracks
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


async def read_object(request: web.Request) -> dict[str, Any]:
    """Read an HTTP request's body as a JSON object, without the top-level fields that are null.

    Raise an Error if the body is malformed, over REQUEST_LIMIT_BYTES, nested deeper than
    MAX_NESTING or too slow to arrive.
    """
    too_large = error_for(
        "request_too_large", f"the body is over the limit of {REQUEST_LIMIT_BYTES:,} bytes"
    )
    if (request.content_length or 0) > REQUEST_LIMIT_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise error_for(
            "request_timeout", f"the body did not arrive within {_BODY_TIMEOUT_S} s"
        ) from None
    except web.RequestPayloadError:
        raise InvalidRequest("the body's transfer encoding is damaged") from None

    if body.count(b"[") + body.count(b"{") > MAX_NESTING:
        changes = _DEPTH_CHANGE[np.frombuffer(_STRING.sub(b"", body), np.uint8)]
        if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
            raise InvalidRequest(f"the body nests deeper than the limit of {MAX_NESTING}")
    try:
        fields = json.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    to_sendable("a field's name", list(fields))
    return {
        name: to_sendable(name[:80], value) for name, value in fields.items() if value is not None
    }
