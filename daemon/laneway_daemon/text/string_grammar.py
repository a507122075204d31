"""A string that is not written as JSON is held to its schema by one regular expression."""

import re

from llguidance import regex_to_lark

from laneway_daemon.text.lark import ANY, any_literal, either, literal, without
from laneway_daemon.text.notations import Notation
from laneway_daemon.text.schema_variants import Variant

_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{_CLOCK})"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}

_NEVER_REACHED = 2**30  # schemas made from types have bounds that Lark cannot hold
_PYTHON_CHARACTER = r"""/[^'\\]|\\[\\'"nrt]/"""
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def single_quoted(text: str) -> str:
    """Return text as a Python string in single quotes."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"


def string_terminal(variant: Variant, notation: Notation) -> str | None:
    """Return the terminal expression for a string of this variant, with its quotes or its end.

    Return None if the notation cannot spell such a string.
    """
    quote, end = notation.quote, notation.string_end
    if variant.values is not None:
        if notation.pythonic:
            return any_literal(map(single_quoted, variant.values))
        if any(end in value for value in variant.values):
            return None
        return any_literal(quote + value + end for value in variant.values)

    schema = variant.schema
    if schema.get("maxLength") == 0:
        return literal(quote + end)
    shapes = [_search_terminal(schema["pattern"])] if "pattern" in schema else []
    if schema.get("format") in FORMATS:
        shapes.append(f"/{FORMATS[schema['format']]}/")
    if None in shapes:
        return None
    limits = [shape for shape in shapes if shape]
    if notation.pythonic:  # a pattern describes the text before any escape, so it allows none
        character = r"/[^'\\]/" if shapes else _PYTHON_CHARACTER
        limits.append(f"{character}*")
    else:
        character = "/(?s:.)/"
        limits.append(without(literal(end)))
    if schema.keys() & {"minLength", "maxLength"}:
        limits.append(character + repeats(schema.get("minLength", 0), schema.get("maxLength")))
    return f"{literal(quote)} ({' & '.join(limits)}) {literal(end)}"


def repeats(fewest: float, most: float | None) -> str:
    """Return the suffix that repeats an expression, without limit if `most` is None."""
    return f"{{{int(fewest)},{'' if most is None or most > _NEVER_REACHED else int(most)}}}"


def _search_terminal(pattern: str) -> str | None:
    """Return the terminal expression for the texts in which a schema's pattern finds a match.

    Return None if the pattern has an anchor elsewhere than at the ends of its alternatives.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    searches = []
    for parts in branches:
        at_start, at_end = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = parts[at_start : len(parts) - at_end]
        if {"^", "$", r"\A", r"\z"} & set(inner):
            return None
        middle = f"/({regex_to_lark(''.join(inner), 'dw')})/"
        searches.append(f"{'' if at_start else ANY} {middle} {'' if at_end else ANY}")
    return either(searches)
