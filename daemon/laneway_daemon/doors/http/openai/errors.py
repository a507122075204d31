"""Errors are reported in OpenAI's shape."""

from laneway_abi.errors import Error
from laneway_daemon.doors.http.errors import message_of, status_of
from laneway_daemon.doors.http.translation.fields import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    503: "server_error",
}
_CODES = {"context_exceeded": "context_length_exceeded"}  # clients act on this one


def openai_error(error: Error) -> Json:
    """Return the body with which OpenAI's API would report an error."""
    return {
        "error": {
            "message": message_of(error),
            "type": _TYPES.get(status_of(error), "invalid_request_error"),
            "param": error.field,
            "code": _CODES.get(error.code, error.code),
        }
    }
