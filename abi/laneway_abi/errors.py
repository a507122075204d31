"""A caller can be told of these errors. Each has a code that names it on the wire."""

from typing import Self


class Error(Exception):
    """This is the base class of the errors that Laneway reports to a client.

    The message names the cause and what to do about it. `code` names the kind of error, and `field`
    is the path of the argument or option at fault, such as `tools[0].type`, or else None.
    """

    code = "error"

    def __init__(self, *args: object, field: str | None = None) -> None:
        """Make an error. `field` is the path of the request's field that is at fault, if any."""
        super().__init__(*args)
        self.field = field

    @classmethod
    def of_field(cls, field: str, problem: str) -> Self:
        """Return an error about one field, with a message that opens with the field's path."""
        return cls(f"{field}: {problem}", field=field)


class InvalidRequest(Error):
    """The request is malformed, or one of its values is out of bounds."""

    code = "invalid_request"


class ContextExceeded(Error):
    """The prompt has more tokens than the model's context holds."""

    code = "context_exceeded"


class ModelNotFound(Error):
    """The request does not name a model that the daemon serves."""

    code = "model_not_found"


class Unsupported(Error):
    """The request asks for something that Laneway or this model cannot do."""

    code = "unsupported"


class Forbidden(Error):
    """The caller is not allowed to do this, such as to manage another user's daemon."""

    code = "forbidden"


class Overloaded(Error):
    """The daemon has no room now, and the same request may succeed once it has.

    A limit on concurrent work is reached, or memory or /dev/shm is short.
    """

    code = "overloaded"


class WorkerFailed(Error):
    """The request keeps killing its worker, or no worker can start."""

    code = "worker_failed"


class ControllerFailed(Error):
    """The request's WebAssembly controller crashed, broke a limit or gave an invalid result."""

    code = "controller_failed"


class ShuttingDown(Error):
    """The daemon is stopping, and takes no new requests."""

    code = "shutting_down"


class Unavailable(Error):
    """The daemon, the model or the conversation store cannot be used."""

    code = "unavailable"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def error_for(code: str, message: str, field: str | None = None) -> Error:
    """Return an instance of the `Error` subclass that has this code, without raising it.

    An unknown code, as from a newer daemon, gives a plain `Error` that keeps the code.
    """
    error = _BY_CODE.get(code, Error)(message, field=field)
    error.code = code
    return error
