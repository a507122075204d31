"""The part of Go's text/template that chat templates use is parsed into a tree."""

import ast
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

MAX_DEPTH = 32  # of blocks, `else if` branches and parentheses together

_SPACE = " \t\r\n"
_STRING = r'"(?:[^"\\\n]|\\[abfnrtv\\"]|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4})*"'
_FIELDS = r"(?:\.[A-Za-z_]\w*)"
_TOKEN = re.compile(
    rf"[{_SPACE}]*({_STRING}|`[^`]*`|(?:\$\w*|\)){_FIELDS}*|{_FIELDS}+|\.(?!\d)|:=|[=(|,]"
    r"|-?(?:0|[1-9][0-9]{0,17})(?![\w.])|[A-Za-z_]\w*)"
)
_OPEN = re.compile(rf"\{{\{{(-[{_SPACE}])?(/\*(?s:.*?)\*/)?")
_CLOSE = re.compile(rf"([{_SPACE}]+-)\}}\}}|[{_SPACE}]*\}}\}}")


class UntranslatableError(Exception):
    """A Go template is not valid, or uses something that has no translation."""


class Field(NamedTuple):
    """This expression is a chain of fields, perhaps empty, as in `$message.Function.Name`."""

    owner: "str | Expression"  # a string is "." or the name of a variable
    names: tuple[str, ...]


class Call(NamedTuple):
    """This expression calls a function, as in `eq .Role "user"`."""

    function: str
    arguments: "list[Expression]"


class Constant(NamedTuple):
    """This expression is a string, a whole number, `true` or `false`."""

    value: str | int


Expression = Field | Call | Constant


class Action(NamedTuple):
    """This node writes an expression's value, or else gives it to the variables that it names."""

    value: Expression
    variables: tuple[str, ...] = ()
    declares: bool = False  # `:=` makes new variables, and `=` sets old ones


class Block(NamedTuple):
    """This node is an `if`, a `with` or a `range`, with what follows its `else`."""

    keyword: str
    head: Action
    body: "list[Node]"
    otherwise: "list[Node]"


class Jump(NamedTuple):
    """This node is a `break` or a `continue`."""

    keyword: str


Node = str | Action | Block | Jump  # a string is literal text
Tokens = deque[str]


def parse_template(source: str) -> list[Node]:
    """Parse a Go template, or raise UntranslatableError."""
    nodes, ending = _parse_nodes(_split(source), 0)
    if ending:
        raise UntranslatableError(f"it has an `{ending[0]}` that belongs to no block")
    return nodes


def _split(source: str) -> Iterator[str | Tokens]:
    """Yield a template's texts, trimmed as `{{-` and `-}}` ask, and the tokens of its actions."""
    position, trims = 0, False
    while True:
        opening = _OPEN.search(source, position)
        text = source[position : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trims else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield text
        if not opening:
            return
        position, tokens = opening.end(), Tokens()
        while not (closing := _CLOSE.match(source, position)):
            if opening[2] or not (token := _TOKEN.match(source, position)):
                raise UntranslatableError(f"it cannot be read at {source[position:][:40]!r}")
            tokens.append(token[1])
            position = token.end()
        position, trims = closing.end(), bool(closing[1])
        if not opening[2]:  # or it is a comment
            yield tokens


def _parse_nodes(items: Iterator[str | Tokens], depth: int) -> tuple[list[Node], Tokens | None]:
    """Parse nodes up to an `else` or `end`, and return them with that action's tokens, if any."""
    nodes: list[Node] = []
    for item in items:
        if isinstance(item, str):
            nodes.append(item)
        elif item and item[0] in ("else", "end"):
            return nodes, item
        elif item and item[0] in ("if", "with", "range"):
            nodes.append(_parse_block(item, items, depth + 1))
        elif list(item) in (["break"], ["continue"]):
            nodes.append(Jump(item[0]))
        else:
            nodes.append(_parse_action(item, depth))
    return nodes, None


def _parse_block(tokens: Tokens, items: Iterator[str | Tokens], depth: int) -> Block:
    """Parse the block that `tokens` open, taking `items` up to its `end`."""
    keyword = tokens.popleft()
    head = _parse_action(tokens, depth)
    body, ending = _parse_nodes(items, depth)
    otherwise: list[Node] = []
    if ending and list(ending)[:2] == ["else", keyword] and keyword != "range":
        ending.popleft()
        return Block(keyword, head, body, [_parse_block(ending, items, depth + 1)])
    if list(ending or ()) == ["else"]:
        otherwise, ending = _parse_nodes(items, depth)
    if list(ending or ()) != ["end"]:
        raise UntranslatableError(f"one `{keyword}` has no `end`")
    return Block(keyword, head, body, otherwise)


def _parse_action(tokens: Tokens, depth: int) -> Action:
    """Parse all of `tokens` as an expression, which may follow variables and `:=` or `=`."""
    variables: tuple[str, ...] = ()
    declares = False
    if found := re.match(r"(\$\w*)(?: , (\$\w*))? (:?=) ", " ".join(tokens)):
        variables, declares = tuple(filter(None, found.groups()[:2])), found[3] == ":="
        for _ in found[0].split():
            tokens.popleft()
    value = _parse_pipeline(tokens, depth)
    if tokens:
        raise UntranslatableError("it has a `)` too many")
    return Action(value, variables, declares)


def _parse_pipeline(tokens: Tokens, depth: int, piped: Expression | None = None) -> Expression:
    """Parse commands joined by `|`. Each takes the value of the one before, `piped`, last."""
    if depth > MAX_DEPTH:
        raise UntranslatableError(f"it nests deeper than the limit of {MAX_DEPTH}")
    function = tokens[0] if tokens and tokens[0].isidentifier() else ""
    operands = []
    while tokens and tokens[0][0] not in "|)":
        operands.append(_parse_operand(tokens, depth))
    operands += [piped] if piped else []
    if function and isinstance(operands[0], Call):
        value: Expression = Call(function, operands[1:])
    elif len(operands) == 1:
        value = operands[0]
    else:
        raise UntranslatableError("an action is empty, or gives arguments to what is no function")
    if tokens and tokens[0] == "|":
        tokens.popleft()
        return _parse_pipeline(tokens, depth + 1, value)
    return value


def _parse_operand(tokens: Tokens, depth: int) -> Expression:
    """Parse a constant, a field, a function's name or a pipeline in parentheses."""
    token = tokens.popleft()
    if token == "(":
        inner = _parse_pipeline(tokens, depth + 1)
        if not tokens:
            raise UntranslatableError("a `(` is never closed")
        names = tuple(tokens.popleft().split(".")[1:])
        return Field(inner, names) if names else inner
    if token[0] in ".$":
        owner, *fields = token.split(".")
        return Field(owner or ".", tuple(filter(None, fields)))
    if token[0] == "`":
        return Constant(token[1:-1].replace("\r", ""))
    if token[0] in '"-0123456789':
        return Constant(_read_literal(token))
    if token in ("true", "false"):
        return Constant(token == "true")
    if not token.isidentifier():
        raise UntranslatableError(f"it has a stray `{token}`")
    return Call(token, [])


def _read_literal(token: str) -> str | int:
    """Return a number's or quoted string's value. `_TOKEN` takes only what Python reads alike."""
    try:
        value: str | int = ast.literal_eval(token)
        str(value).encode()
    except (SyntaxError, ValueError):
        raise UntranslatableError(f"its string {token[:40]!r} is not valid") from None
    return value
