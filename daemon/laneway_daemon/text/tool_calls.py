"""Tool calls are taken out of a reply as it streams. A grammar has held them to their form."""

import hashlib
import re
from collections.abc import Mapping

from laneway_abi.protocol.answers import Chunk
from laneway_abi.protocol.records import ToolCallDelta
from laneway_daemon.text.argument_reader import ArgumentReader
from laneway_daemon.text.holding import find_marker
from laneway_daemon.text.notations import ParameterTypes
from laneway_daemon.text.tool_forms import ID, ID_PATTERN, ToolForm


def _head_pattern(form: ToolForm) -> re.Pattern[str]:
    """Return a regex for all of a call that precedes its arguments. It captures the tool's name."""
    endings = "|".join(re.escape(text).replace(ID, ID_PATTERN) for text in form.after_name)
    if form.notation and not endings:  # only the start of the arguments ends the name
        endings = f"(?={re.escape(form.notation.opening)})"
    return re.compile(rf"{re.escape(form.before_name)}([\w.:/-]+)(?:{endings})")


class CallParser:
    """This extracts tool calls from a streaming answer, as `ToolCallDelta`s, for `ReplyText`.

    It passes on the text before the first tool call, and relies on a grammar for their syntax.
    """

    def __init__(
        self,
        form: ToolForm,
        salt: bytes,
        types: Mapping[str, ParameterTypes] = {},
        *,
        must_call: bool,
    ) -> None:
        """Prepare to read tool calls in the syntax `form`. With `must_call`, no text precedes them.

        The calls' ids come from `salt`, so that a resumed reply has the same ones. `types` has the
        types of each tool's parameters, for a form whose strings are bare.
        """
        self._form, self._salt, self._types = form, salt, types
        self._head = _head_pattern(form)
        self._must_call, self._may_call = must_call, True
        self._is_triggered = False
        self._arguments: ArgumentReader | None = None  # while a call's arguments are being read
        self._held = ""
        self._calls = 0

    @property
    def has_begun(self) -> bool:
        """Return whether the reply has reached its first tool call, after which it has no text."""
        return self._must_call or self._is_triggered

    def feed(self, new: str, into: Chunk) -> str:
        """Take more of the answer, add tool call deltas to `into`, and return the plain text.

        Text that may be the start of a tool call is held back.
        """
        rest, self._held, text = self._held + new, "", ""
        if not self._is_triggered:
            text, rest = self._read_text(rest)
        while rest:
            if self._arguments:
                rest = self._read_arguments(self._arguments, rest, into)
            else:
                rest = self._read_head(rest, into)
        return text

    def finish(self) -> str:
        """Return the held-back plain text. A tool call cut before its arguments is dropped."""
        return "" if self.has_begun else self._held

    def _read_text(self, text: str) -> tuple[str, str]:
        """Split text into what is surely plain text, and what follows a tool call's trigger.

        An end that may be the start of a trigger is held back, and is in neither.
        """
        if not self._may_call:
            return text, ""
        at, trigger = find_marker(text, self._form.triggers)
        certain = text[:at].rstrip()
        if self._form.is_bare and certain:
            self._may_call = False
            return text, ""
        if trigger:
            self._is_triggered = True
            return certain, text[at + len(trigger) :]
        self._held = text[len(certain) :]
        return certain, ""

    def _read_head(self, text: str, into: Chunk) -> str:
        """Add a new tool call's name and id to `into`, and return the text from its arguments on.

        If the arguments have not been reached yet, hold the text back and return "".
        """
        if not (head := self._head.search(text)):
            self._held = text
            return ""
        digest = hashlib.sha256(self._salt + b"%d" % self._calls).hexdigest()
        into.add_call(ToolCallDelta(self._calls, "", f"call_{digest[:24]}", head[1]))
        self._arguments = ArgumentReader(self._form.notation, self._types.get(head[1], {}))
        self._calls += 1
        return text[head.end() :]

    def _read_arguments(self, reader: ArgumentReader, text: str, into: Chunk) -> str:
        """Add a tool call's arguments to `into` as JSON, and return the text that follows them."""
        arguments, rest = reader.feed(text)
        if arguments:
            into.add_call(ToolCallDelta(self._calls - 1, arguments))
        if rest is not None:
            self._arguments = None
        return rest or ""
