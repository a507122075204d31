"""Tool calls are taken out of a reply as it streams. A grammar has held them to their form."""

import hashlib
import re
from enum import Enum, auto

from laneway_abi.protocol.answers import Chunk
from laneway_abi.protocol.records import ToolCallDelta
from laneway_daemon.text.holding import possible_start
from laneway_daemon.text.tool_forms import ToolForm

_HEAD = re.compile(r'"name": "([^"]+)", "\w+": ')


class _ParserState(Enum):
    """This says what `CallParser` is reading: plain TEXT, or a tool call's HEAD or ARGUMENTS.

    The head is all that comes before the arguments, including the tool's name.
    """

    TEXT = auto()
    HEAD = auto()  # of the first call, or anywhere after a call's arguments
    ARGUMENTS = auto()


class CallParser:
    """This extracts tool calls from a streaming answer, as `ToolCallDelta`s, for `ReplyText`.

    It passes on the text before the first tool call, and relies on a grammar for their syntax.
    """

    def __init__(self, form: ToolForm, salt: bytes, *, must_call: bool) -> None:
        """Prepare to read tool calls in the syntax `form`. With `must_call`, no text precedes them.

        The calls' ids come from `salt`, so that a resumed reply has the same ones.
        """
        self._form, self._salt = form, salt
        self._state = _ParserState.HEAD if must_call else _ParserState.TEXT
        self._held = ""
        self._may_call = True
        self._calls = self._depth = 0
        self._in_string = self._escaped = False

    @property
    def has_begun(self) -> bool:
        """Return whether the reply has reached its first tool call, after which it has no text."""
        return self._state != _ParserState.TEXT

    def feed(self, new: str, into: Chunk) -> str:
        """Take more of the answer, add tool call deltas to `into`, and return the plain text.

        Text that may be the start of a tool call is held back.
        """
        rest, self._held, text = self._held + new, "", ""
        if self._state == _ParserState.TEXT:
            text, rest = self._read_text(rest)
        while rest:
            read = self._read_head if self._state == _ParserState.HEAD else self._read_arguments
            rest = read(rest, into)
        return text

    def finish(self) -> str:
        """Return the held-back plain text. A tool call cut before its arguments is dropped."""
        return self._held if self._state == _ParserState.TEXT else ""

    def _read_text(self, text: str) -> tuple[str, str]:
        """Split text into what is surely plain text, and what follows a tool call's opening.

        An end that may be the start of that opening is held back, and is in neither.
        """
        if not self._may_call:
            return text, ""
        before, found, after = text.partition(self._form.trigger)
        if not self._form.before and before.strip():
            self._may_call = False
            return text, ""
        if found:
            self._state = _ParserState.HEAD
            return before.rstrip(), after
        certain = text[: possible_start(text, self._form.trigger)].rstrip()
        self._held = text[len(certain) :]
        return certain, ""

    def _read_head(self, text: str, into: Chunk) -> str:
        """Add a new tool call's name and id to `into`, and return the text from its arguments on.

        If the arguments have not been reached yet, hold the text back and return "".
        """
        if not (head := _HEAD.search(text)):
            self._held = text
            return ""
        digest = hashlib.sha256(self._salt + b"%d" % self._calls).hexdigest()
        into.add_call(ToolCallDelta(self._calls, "", f"call_{digest[:24]}", head[1]))
        self._state, self._calls = _ParserState.ARGUMENTS, self._calls + 1
        return text[head.end() :]

    def _read_arguments(self, text: str, into: Chunk) -> str:
        """Add a tool call's arguments to `into` up to their last brace, and return the rest."""
        end = len(text)
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if character == "}" and not self._depth:
                    self._state, end = _ParserState.HEAD, at + 1
                    break
        into.add_call(ToolCallDelta(self._calls - 1, text[:end]))
        return text[end:]
