"""A Lark grammar becomes one regular expression, so that it can bind a string inside a tool call.

Every form of call knows how to quote a string that has a `pattern`. A rule that uses itself is
unrolled a few times, so the expression matches only sentences of the grammar, but not the deepest.
"""

import json
import re
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

MOST_NESTING = 8
_MOST_CHARACTERS = 2**16
_UNROLLED_CHARACTERS = 2**13  # a deeper unrolling is not worth a longer expression
_TOO_LONG = f"written out, it is over the limit of {_MOST_CHARACTERS:,} characters"

_TOKEN = re.compile(
    r"""(?P<space>[ \t\r]+|(?://|\#)[^\n]*|\n(?=(?:\s|(?://|\#)[^\n]*\n)*+\|))
    |"(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\\n])+/[imsux]*|%\w+|->|\.\.|[\w-]+|\n|\S""",
    re.VERBOSE,
)
_FLOAT = r"(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+"
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[-+]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[-+]?(?:{_FLOAT})",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[-+]?(?:{_FLOAT}|\d+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
}


class _TooLong(ValueError):
    """The expression has outgrown its limit."""


class _Item(NamedTuple):
    """This is a name, an expression or a group of alternatives, with how often it is repeated."""

    name: str = ""
    pattern: str = ""
    group: "_Alternatives | None" = None
    repeats: str = ""


_Alternatives = list[list[_Item]]


def pattern_for(grammar: str) -> str:
    """Return an anchored regular expression for a Lark grammar, or raise ValueError."""
    rules, ignored = _read_rules(grammar)
    pattern = None
    for depth in range(1, MOST_NESTING + 1):
        limit = _UNROLLED_CHARACTERS if pattern else _MOST_CHARACTERS
        try:
            deeper = _Expansion(rules, ignored, depth, limit).of_name("start")
        except _TooLong:
            if pattern is None:
                raise
            break
        if pattern is not None and deeper == pattern:
            break
        pattern = deeper
    if pattern is None:
        raise ValueError("its rule `start` never ends")
    return f"^{pattern}$"


def _read_rules(grammar: str) -> tuple[dict[str, _Alternatives], _Alternatives]:
    """Return a grammar's rules and terminals by name, and what it has marked with %ignore."""
    rules = {name: [[_Item(pattern=pattern)]] for name, pattern in _COMMON.items()}
    ignored: _Alternatives = []
    lines: list[list[str]] = [[]]
    for found in _TOKEN.finditer(grammar.removeprefix("\ufeff")):
        if found[0] == "\n" and not found["space"]:
            lines.append([])
        elif not found["space"]:
            lines[-1].append(found[0])
    for line in filter(None, lines):
        if line[0] == "%import":
            if line[-2:-1] == ["->"] and len(line) > 3 and line[-3] in _COMMON:
                rules[line[-1]] = rules[line[-3]]
        elif line[0] == "%ignore":
            ignored += _read_alternatives(line[:0:-1])
        elif ":" in line and not line[0].startswith("%"):
            name = line[line[0] in "?!"]
            rules[name] = _read_alternatives(line[: line.index(":") : -1])
        else:
            raise ValueError(f"{' '.join(line)[:80]!r} is no rule")
    return rules, ignored


def _read_alternatives(stack: list[str], end: str = "") -> _Alternatives:
    """Take tokens from the end of `stack` up to the token `end`, or all if there is none."""
    alternatives: _Alternatives = [[]]
    while stack:
        if (token := stack.pop()) == end:
            return alternatives
        if token == "|":
            alternatives.append([])
        elif token == "->":  # a label for the parse tree
            del stack[-1:]
        else:
            item = _read_item(token, stack)
            if repeats := _read_repeats(stack):
                item = _Item(group=[[item]], repeats=repeats)
            alternatives[-1].append(item)
    if end:
        raise ValueError(f"a {end!r} is missing")
    return alternatives


def _read_item(token: str, stack: list[str]) -> _Item:
    """Return the item that opens with `token`."""
    if token == "(":
        return _Item(group=_read_alternatives(stack, ")"))
    if token == "[":
        return _Item(group=_read_alternatives(stack, "]"), repeats="?")
    if token.startswith('"') and stack[-1:] == [".."] and len(stack) > 1:
        last = stack.pop(-2)
        stack.pop()
        return _Item(pattern=f"[{_escaped(token)}-{_escaped(last)}]")
    if token.startswith('"'):
        return _Item(pattern=f"(?{'i' * token.endswith('i')}:{_escaped(token)})")
    if token.startswith("/") and len(token) > 1:
        body, _, flags = token[1:].rpartition("/")
        return _Item(pattern=f"(?{flags}:{body})")
    if not re.fullmatch(r"[\w-]+", token):
        raise ValueError(f"{token[:80]!r} is not supported here")
    return _Item(name=token)


def _read_repeats(stack: list[str]) -> str:
    """Take the operator that repeats the last item, and return it as a regular expression's."""
    ahead = " ".join(reversed(stack[-5:]))
    if not (found := re.match(r"[?*+]|~ \d+( \.\. \d+)?|\{ (\d+ )?(, )?(\d+ )?\}", ahead)):
        return ""
    del stack[-len(found[0].split()) :]
    counts = found[0].replace(" ", "").replace("..", ",").strip("~{}")
    return counts if counts in ("?", "*", "+") else f"{{{'0' * counts.startswith(',')}{counts}}}"


def _escaped(literal: str) -> str:
    """Return the expression that matches a quoted string's text."""
    source = re.sub(r"\\(x..|.)", lambda it: it[0].replace("\\x", "\\u00", 1), literal.rstrip("i"))
    text = re.sub(r"[\\.+*?()|\[\]{}^$&~-]", r"\\\g<0>", json.loads(source, strict=False))
    return re.sub(r"[\x00-\x1f]", lambda it: f"\\x{ord(it[0]):02x}", text)


class _Expansion:
    """This writes out a grammar, with no rule more than `depth` times inside itself.

    Its methods return None for what cannot be written within that depth.
    """

    def __init__(
        self, rules: dict[str, _Alternatives], ignored: _Alternatives, depth: int, limit: int
    ) -> None:
        self._rules, self._depth, self._limit = rules, depth, limit
        self._open: Counter[str] = Counter()
        self._gap, self._items_left = "", 4 * limit  # what is thrown away takes time too
        if ignored:
            self._gap = f"{self._of_alternatives(ignored, gap='')}?"

    def of_name(self, name: str) -> str | None:
        """Return the expression for a rule or a terminal."""
        if name not in self._rules:
            raise ValueError(f"{name[:80]!r} is not defined")
        if self._open[name] == self._depth:
            return None
        self._open[name] += 1
        pattern = self._of_alternatives(self._rules[name], "" if name.isupper() else self._gap)
        self._open[name] -= 1
        return pattern

    def _of_alternatives(self, alternatives: _Alternatives, gap: str) -> str | None:
        """Return the expression for some alternatives, with `gap` after each of their terminals."""
        possible = []
        for items in alternatives:
            written = (self._of_item(item, gap) for item in items)
            parts = list(takewhile(lambda part: part is not None, written))
            if len(parts) == len(items):
                possible.append("".join(filter(None, parts)))
        if sum(map(len, possible)) > self._limit:
            raise _TooLong(_TOO_LONG)
        return f"(?:{'|'.join(possible)})" if possible else None

    def _of_item(self, item: _Item, gap: str) -> str | None:
        """Return the expression for one item."""
        if not self._items_left:
            raise _TooLong(_TOO_LONG)
        self._items_left -= 1
        if item.group is not None:
            if (pattern := self._of_alternatives(item.group, gap)) is None:
                return "" if item.repeats.startswith(("?", "*", "{0")) else None
            return pattern + item.repeats
        pattern = self.of_name(item.name) if item.name else item.pattern
        is_terminal = not item.name or item.name.isupper()
        return pattern and pattern + gap * is_terminal
