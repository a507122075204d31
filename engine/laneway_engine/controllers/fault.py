"""One exception says that a controller cannot go on."""


class ControllerFault(Exception):
    """The controller did something wrong, or passed a limit. The message is for its author."""
