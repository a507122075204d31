"""A request's JSON body is read within limits of size, nesting and time."""

import asyncio
import gzip
import io
import json
import re
import zlib
from typing import Any

import numpy as np
import zstandard
from aiohttp import web

from laneway_abi.errors import InvalidRequest, error_for
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES
from laneway_abi.protocol.options import to_sendable
from laneway_daemon.doors.http.translation.fields import with_whole_numbers

MAX_NESTING = 64
_BODY_TIMEOUT_S = 30
_LARGEST_WINDOW_BYTES = 2**23  # as HTTP allows for zstd
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)  # never fails, so it never backtracks
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_ESCAPED_HALF = re.compile(rb"\\u[dD][89a-fA-F]")
_LONG_NUMBER = re.compile(rb"\d{19}")
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


async def read_object(request: web.Request) -> dict[str, Any]:
    """Read an HTTP request's body as a JSON object, without the top-level fields that are null.

    Raise an Error if the body is malformed, over REQUEST_LIMIT_BYTES before or after it is
    decompressed, nested deeper than MAX_NESTING or too slow to arrive.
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
    if encoding := request.headers.get("Content-Encoding", "").strip().lower():
        body = await asyncio.to_thread(_decompress, body, encoding)
        if len(body) > REQUEST_LIMIT_BYTES:
            raise too_large

    if body.count(b"[") + body.count(b"{") > MAX_NESTING:
        changes = _DEPTH_CHANGE[np.frombuffer(_STRING.sub(b"", body), np.uint8)]
        if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
            raise InvalidRequest(f"the body nests deeper than the limit of {MAX_NESTING}")
    try:
        read_integer = _integer_or_float if _LONG_NUMBER.search(body) else None  # which is slower
        fields = json.loads(body.decode("utf-8-sig"), parse_int=read_integer)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    if _ESCAPED_HALF.search(body):  # JavaScript cuts text inside an emoji, and keeps it so
        fields = json.loads(_HALF_CHARACTER.sub("\ufffd", json.dumps(fields, ensure_ascii=False)))
    to_sendable("a field's name", list(fields))
    given = {name: value for name, value in with_whole_numbers(fields).items() if value is not None}
    return {name: to_sendable(name[:80], value) for name, value in given.items()}


def _integer_or_float(digits: str) -> int | float:
    """Read an integer, as a float if it is beyond 64 bits, where JavaScript puts int64's bounds."""
    return value if -(2**63) <= (value := int(digits)) < 2**64 else float(digits)


def _decompress(body: bytes, encoding: str) -> bytes:
    """Return a body's content, of which at most one byte more than the limit is decompressed."""
    most = REQUEST_LIMIT_BYTES + 1
    try:
        match encoding:
            case "identity":
                return body
            case "gzip" | "x-gzip":
                return gzip.GzipFile(fileobj=io.BytesIO(body)).read(most)
            case "zstd":
                decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW_BYTES)
                return decompressor.stream_reader(body, read_across_frames=True).read(most)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InvalidRequest(f"the body is not valid {encoding}: {error}") from None
    raise error_for(
        "unsupported_encoding",
        f"the Content-Encoding {encoding[:40]!r} is not supported; use gzip, zstd or none",
    )
