"""These are the pieces from which llguidance's grammars are written, and their one check."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from laneway_abi.errors import InvalidRequest

Subgrammar = dict[str, Any]  # one of the grammars in llguidance's list

ANY = "/(?s:.*)/"
# llguidance sees at once that the complement of this is empty. For ANY, which is only valid UTF-8,
# it would search every length that a string's `maxLength` allows, and run out of fuel.
ANY_BYTES = r"(~/[^\s\S]/)"
_LIMITS = LLParserLimits(verbose_errors=False)


def literal(text: str) -> str:
    """Quote text as a string in a Lark grammar. An empty text needs nothing there."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def either(choices: Iterable[str]) -> str:
    """Return the expression that matches any one of these expressions, of which one may be ""."""
    distinct = dict.fromkeys(choices)
    group = " | ".join(filter(None, distinct))
    return f"({group}){'?' * ('' in distinct)}" if group else ""


def any_literal(texts: Iterable[str]) -> str:
    """Return the expression that matches any one of these texts."""
    return either(map(literal, texts))


def without(expression: str) -> str:
    """Return the terminal expression for any text in which `expression` matches nowhere."""
    return f"({ANY} & ~({ANY} {expression} {ANY_BYTES}))"


def styled_schema(schema: dict[str, Any], *, strict: bool) -> dict[str, Any]:
    """Return a schema with the options that make llguidance space its JSON as `json.dumps` does.

    Fixed spacing stops a model wandering in white space, forces more tokens, and matches how a chat
    template writes a tool call back. Unless `strict`, unsupported keywords are tolerated.
    """
    style = {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": not strict,
        "coerce_one_of": not strict,
    }
    return schema | {"x-guidance": style}


def serialize_grammars(*parts: Subgrammar) -> str:
    """Return grammars as the JSON that llguidance takes, in which the first is the main one."""
    try:
        return json.dumps({"grammars": parts}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"a schema is not JSON: {error}") from None


def find_compile_error(grammar: str) -> str:
    """Return llguidance's reason why a grammar does not compile, or "" if it does."""
    return LLMatcher.validate_grammar(grammar, limits=_LIMITS)
