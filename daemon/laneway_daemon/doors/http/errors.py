"""Errors in OpenAI's shape."""

import re
from typing import Any

from aiohttp import web

from laneway_abi.errors import Error

_RETRY_AFTER_S = 1
_STATUSES = {
    "invalid_request": 400,
    "context_exceeded": 400,
    "unsupported": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
    "overloaded": 429,
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    503: "server_error",
}
_OPENAI_CODES = {"context_exceeded": "context_length_exceeded"}  # clients act on this one
_FIELD = re.compile(r"([a-z_]+[\w.\[\]]*): |the option '(\w+)'")


def error_body(error: Error) -> dict[str, Any]:
    field = _FIELD.match(str(error))
    return {
        "error": {
            "message": str(error),
            "type": _TYPES.get(_STATUSES.get(error.code, 503), "invalid_request_error"),
            "param": field and (field[1] or field[2]),
            "code": _OPENAI_CODES.get(error.code, error.code),
        }
    }


def error_response(error: Error) -> web.Response:
    response = web.json_response(error_body(error), status=_STATUSES.get(error.code, 503))
    if response.status in (429, 503):
        response.headers["Retry-After"] = str(_RETRY_AFTER_S)
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
