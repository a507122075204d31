"""Errors are reported in Ollama's shape."""

from laneway_abi.errors import Error
from laneway_daemon.doors.http.errors import message_of
from laneway_daemon.doors.http.translation.fields import Json


def ollama_error(error: Error) -> Json:
    """Return the body with which Ollama would report an error."""
    return {"error": message_of(error)}
