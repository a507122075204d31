"""Errors are reported in Anthropic's shape."""

from laneway_abi.errors import Error
from laneway_daemon.doors.http.errors import message_of, status_of
from laneway_daemon.doors.http.translation.fields import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "api_error",
}


def anthropic_error(error: Error) -> Json:
    """Return the body with which Anthropic's API would report an error."""
    kind = _TYPES.get(status_of(error), "invalid_request_error")
    message = message_of(error)
    return {"type": "error", "error": {"type": kind, "message": message}}
