"""An error has one HTTP status in every dialect, and a body in the dialect that was spoken."""

from collections.abc import Callable

from aiohttp import web

from laneway_abi.errors import ContextExceeded, Error
from laneway_daemon.doors.http.translation.fields import Json

ErrorWriter = Callable[[Error], Json]

_RETRY_AFTER_S = 1
_STATUSES = {
    "invalid_request": 400,
    "context_exceeded": 400,
    "unsupported": 400,
    "previous_response_not_found": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
    "unsupported_encoding": 415,
    "overloaded": 429,
}


def message_of(error: Error) -> str:
    """Return an error's message, with the phrases by which agents know a full context."""
    if isinstance(error, ContextExceeded):
        return f"prompt is too long: {error} (it exceeds the available context size)"
    return str(error)


def status_of(error: Error) -> int:
    """Return the HTTP status for an error's code, or 503 for a code that `_STATUSES` lacks."""
    return _STATUSES.get(error.code, 503)


def error_response(error: Error, write_body: ErrorWriter) -> web.Response:
    """Return the JSON response for an error, with its status and the body that `write_body` makes.

    A 429 or 503 gets the header `Retry-After`, and a 401 gets `WWW-Authenticate`.
    """
    response = web.json_response(write_body(error), status=status_of(error))
    if response.status in (429, 503):
        response.headers["Retry-After"] = str(_RETRY_AFTER_S)
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
