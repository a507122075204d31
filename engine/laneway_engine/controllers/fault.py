"""One exception says that a controller cannot go on."""


class ControllerFault(Exception):
    """This is raised when a WebAssembly controller is invalid, traps or exceeds a limit.

    The message is for the controller's author, and goes to the daemon in a `Failure`.
    """
