"""What a translation leaves out of a request is noted, and reported in the reply's headers."""

import logging
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from laneway_abi.errors import Error

log = logging.getLogger("laneway")

IGNORED_HEADER, DROPPED_HEADER = "x-laneway-ignored", "x-laneway-dropped-messages"
_MOST_LISTED, _MOST_LOGGED = 32, 1024
_LONGEST_NAME = 80


@dataclass
class Notes:
    """These are the notes on one HTTP request. With `strict`, nothing may be ignored.

    `logged` has the names that have been logged, and is shared by all of a door's requests.
    """

    strict: bool = False
    logged: set[str] = field(default_factory=set)
    ignored: dict[str, None] = field(default_factory=dict)  # in order
    dropped_messages: int = 0

    def headers(self) -> dict[str, str]:
        """Return the headers that tell the client of the notes."""
        values = {IGNORED_HEADER: ", ".join(self.ignored), DROPPED_HEADER: self.dropped_messages}
        return {name: str(value) for name, value in values.items() if value}


current_notes: ContextVar[Notes] = ContextVar("notes")


def ignore(name: str, refusal: Error | None = None) -> None:
    """Note that a part of the request is being ignored, or under `--strict-requests` refuse it.

    A part that has no `refusal` is only ever noted.
    """
    notes = current_notes.get(Notes())
    if notes.strict and refusal:
        raise refusal
    if len(notes.ignored) < _MOST_LISTED:
        name = quote(name[:_LONGEST_NAME], safe="[]=")[:_LONGEST_NAME]
        notes.ignored[name] = None
        if name not in notes.logged and len(notes.logged) < _MOST_LOGGED:
            notes.logged.add(name)
            log.info("ignoring %s in a request, as in any that follow", name)


def is_strict() -> bool:
    """Return whether the request is under `--strict-requests`."""
    return current_notes.get(Notes()).strict
