"""Some models write a tool call's arguments in one of these notations, and not in JSON."""

import json
from collections.abc import Mapping

from msgspec import Struct

# By parameter, these are the JSON types that its value may have, where the notation does not show
# them. A string is bare only if "string" is among them. The key "" stands for any other parameter.
ParameterTypes = dict[str, list[str]]

# Models write these three values as JSON does and as Python does, whatever their notation.
WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"


class Notation(Struct, frozen=True):
    """This describes how a model spells an object, for the grammar, the reader and the prompt.

    An object is `opening`, its members with `separator` between them, and `closing`. A member is
    `before_key`, the key, `after_key`, the value and `after_value`. A list is in square brackets.
    """

    opening: str
    after_key: str
    separator: str
    closing: str
    quote: str  # with none, a string is bare, and lists and objects within a value are JSON
    before_key: str = ""
    after_value: str = ""
    pythonic: bool = False  # strings have escapes and either quote, and inner objects are dicts
    sorts_keys: bool = False

    @property
    def string_end(self) -> str:
        """Return the text that ends a string, which the string itself cannot hold."""
        return self.quote or self.after_value.rstrip()


XML = Notation("", ">\n", "", "</function>", "", "<parameter=", "\n</parameter>\n")
GEMMA = Notation("{", ":", ",", "}", '<|"|>', sorts_keys=True)
PYTHON = Notation("(", "=", ", ", ")", "'", pythonic=True)


def write_json(value: object) -> str:
    """Return a value as JSON with non-ASCII characters unescaped, as chat templates write it."""
    return json.dumps(value, ensure_ascii=False)


def write_arguments(arguments: object, notation: Notation | None) -> str:
    """Return a call's arguments as a model writes them. With no `notation`, they are JSON."""
    if not (notation and isinstance(arguments, Mapping)):
        return write_json(arguments)
    members = (
        f"{notation.before_key}{key}{notation.after_key}"
        f"{_write_value(arguments[key], notation)}{notation.after_value}"
        for key in (sorted(arguments, key=str.lower) if notation.sorts_keys else arguments)
    )
    return notation.opening + notation.separator.join(members) + notation.closing


def _write_value(value: object, notation: Notation) -> str:
    """Return one argument's value, or a part of one, in a notation."""
    if isinstance(value, str) and not notation.pythonic:
        return notation.quote + value + notation.quote
    if isinstance(value, list) and notation.quote:
        return f"[{notation.separator.join(_write_value(item, notation) for item in value)}]"
    if isinstance(value, dict) and notation.quote and not notation.pythonic:
        return write_arguments(value, notation)
    if notation.pythonic and (value is None or isinstance(value, bool)):
        return repr(value)
    return write_json(value)
