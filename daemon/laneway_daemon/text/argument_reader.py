"""A tool call's arguments become JSON as they stream, whatever notation the model writes."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from laneway_daemon.text.holding import possible_start
from laneway_daemon.text.notations import NUMBER, WORDS, Notation, ParameterTypes, write_json

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields whenever it needs more text
Sink = Callable[[str], object]

_SCALAR = re.compile(r"[-+.\w]*")
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PUNCTUATION = {",": ", ", ":": ": ", " ": ""}
_CONTAINERS = {"{": "object", "[": "array"}


class ArgumentReader:
    """This translates one call's arguments into JSON for `CallParser`, in linear time.

    It relies on the grammar for their syntax. JSON is understood within every notation, since the
    grammar falls back on it for a schema that the notation cannot express.
    """

    def __init__(self, notation: Notation | None, types: ParameterTypes) -> None:
        self._notation, self._types = notation, types
        self._text, self._at = "", 0
        self._json: list[str] = []
        self._reading = self._read_arguments()

    def feed(self, new: str) -> tuple[str, str | None]:
        """Take more text, and return the new JSON and the text that follows the arguments.

        The latter is None until they have ended.
        """
        self._text, self._at = self._text[self._at :] + new, 0
        has_ended = next(self._reading, True)
        written = "".join(self._json)
        self._json.clear()
        return written, self._text[self._at :] if has_ended else None

    def _read_arguments(self) -> Reading[None]:
        """Read the whole of the arguments."""
        notation = self._notation
        if not notation or notation.opening == "{":
            yield from self._read_value()
            return
        yield from self._take(len(notation.opening))
        if (yield from self._is_next("{")):
            yield from self._read_value()
            return
        self._json.append("{")
        comma = ""
        while not (yield from self._is_next(notation.closing)):
            yield from self._take(len(notation.before_key + (comma and notation.separator)))
            self._json.append(comma)
            key = yield from self._read_key(notation.after_key)
            types = self._types.get(key, self._types.get("", []))
            if "string" in types:
                yield from self._read_bare_value(notation.after_value, types)
            else:
                yield from self._read_value()
                yield from self._take(len(notation.after_value))
            comma = ", "
        yield from self._take(len(notation.closing))
        self._json.append("}")

    def _read_key(self, end: str) -> Reading[str]:
        """Read a key that has no quotes, and the text `end` after it. Return the key."""
        parts: list[str] = []
        yield from self._pass_until(end, parts.append)
        key = "".join(parts)
        self._json.append(write_json(key) + ": ")
        return key

    def _read_bare_value(self, end: str, types: list[str]) -> Reading[None]:
        """Read a value and its `end`. It is a string unless it starts like another of `types`."""
        if _CONTAINERS.get((yield from self._peek())) in types:
            yield from self._read_value()
            yield from self._take(len(end))
            return
        word = (yield from self._take_scalar()) if len(types) > 1 else ""
        is_number = "number" in types and re.fullmatch(NUMBER, word)
        is_word = any(word in WORDS.get(kind, ()) for kind in types)
        if (is_number or is_word) and (yield from self._peek()) == end[0]:
            self._json.append(_JSON_WORDS.get(word, word))
            yield from self._take(len(end))
            return
        self._json.append('"' + word)
        yield from self._pass_until(end, self._write_text)
        self._json.append('"')

    def _read_value(self) -> Reading[None]:
        """Read a value whose strings have quotes. It uses no recursion, so any depth will do."""
        quote = self._notation.quote if self._notation else ""
        brackets: list[str] = []  # those that are open
        wants_key = False
        while True:
            first = yield from self._peek()
            if first in _UNESCAPED:
                yield from self._read_escaped_string()
            elif first in "{[]}, :":
                self._json.append(_PUNCTUATION.get(first, first))
                self._at += 1
                if first in _CONTAINERS:
                    brackets.append(first)
                elif first in "]}":
                    del brackets[-1:]
                if first != " ":
                    wants_key = first in "{," and brackets[-1:] == ["{"]
            elif first == quote[:1]:
                yield from self._take(len(quote))
                self._json.append('"')
                yield from self._pass_until(quote, self._write_text)
                self._json.append('"')
            elif wants_key:
                yield from self._read_key(":")
                wants_key = False
            else:
                word = (yield from self._take(1)) + (yield from self._take_scalar())
                self._json.append(_JSON_WORDS.get(word, word))
            if not brackets:
                return

    def _read_escaped_string(self) -> Reading[None]:
        """Read a string of JSON's, which passes unchanged, or one in Python's single quotes."""
        quote = yield from self._take(1)
        is_json = quote == '"'
        write = self._json.append if is_json else self._write_text
        self._json.append('"')
        while True:
            yield from self._pass_run(_UNESCAPED[quote], write)
            if (yield from self._take(1)) == quote:
                break
            escaped = yield from self._take(1)
            write("\\" + escaped if is_json else _ESCAPES.get(escaped, escaped))
        self._json.append('"')

    def _write_text(self, text: str) -> None:
        """Write a part of a string, with JSON's escapes."""
        self._json.append(write_json(text)[1:-1])

    def _peek(self) -> Reading[str]:
        """Return the next character, and leave it unread."""
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def _is_next(self, text: str) -> Reading[bool]:
        """Return whether `text` comes next, and leave it unread."""
        while (ahead := self._text[self._at : self._at + len(text)]) != text:
            if not text.startswith(ahead):
                return False
            yield
        return True

    def _take(self, count: int) -> Reading[str]:
        """Read and return `count` characters."""
        while len(self._text) - self._at < count:
            yield
        self._at += count
        return self._text[self._at - count : self._at]

    def _take_scalar(self) -> Reading[str]:
        """Read and return as many characters as could belong to a number or a word."""
        parts: list[str] = []
        yield from self._pass_run(_SCALAR, parts.append)
        return "".join(parts)

    def _pass_run(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Give `sink` the characters that `run` matches, up to the first that it does not."""
        while found := run.match(self._text, self._at):
            sink(found[0])
            self._at = found.end()
            if self._at < len(self._text):
                return
            yield

    def _pass_until(self, end: str, sink: Sink) -> Reading[None]:
        """Give `sink` the text before `end` as it becomes certain, and then read `end` too."""
        while (at := self._text.find(end, self._at)) < 0:
            unread = self._text[self._at :]
            certain = unread[: possible_start(unread, end)]
            sink(certain)
            self._at += len(certain)
            yield
        sink(self._text[self._at : at])
        self._at = at + len(end)
