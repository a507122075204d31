"""An expression of a Go template is translated into Jinja, over the chat as transformers has it.

Two things differ from Ollama on purpose. JSON is spaced and ordered as transformers writes it,
which is what models were trained on. A string's length and slices count characters, not bytes.
"""

import json
import re
from collections.abc import Mapping

from laneway_engine.checkpoint.ollama.go_syntax import (
    Call,
    Constant,
    Expression,
    Field,
    UntranslatableError,
)

# Every translation opens with these. `show` writes a value, and `print` is Go's function.
MACROS = """\
{% macro show(value) %}{{ value if value is string else value | tojson }}{% endmacro %}
{% macro print(values) %}{% for value in values %}
{% if not (loop.first or value is string or loop.previtem is string) %}{{ " " }}{% endif %}
{{ show(value) }}{% endfor %}{% endmacro %}
"""

# Each field's key in Jinja's values, and the value that it has where that key is missing.
_FIELDS = {
    # These are of the template's root, `$`.
    "System": ("system", '""'),
    "Prompt": ("prompt", '""'),
    "Response": ("response", '""'),
    "Suffix": ("suffix", '""'),
    "Messages": ("messages", "[]"),
    "Tools": ("tools", "[]"),
    "Think": ("think", "false"),
    "IsThinkSet": ("is_think_set", "false"),
    "ThinkLevel": ("think_level", '""'),
    # These are of a message.
    "Role": ("role", '""'),
    "Content": ("content", '""'),
    "Thinking": ("reasoning_content", '""'),
    "Images": ("images", "[]"),
    "ToolCalls": ("tool_calls", "[]"),
    "ToolCallID": ("tool_call_id", '""'),
    "ToolName": ("name", '""'),
    # These are of a tool, or of a call to one.
    "ID": ("id", '""'),
    "Type": ("type", '""'),
    "Function": ("function", "{}"),
    "Name": ("name", '""'),
    "Arguments": ("arguments", "{}"),
    "Description": ("description", '""'),
    "Parameters": ("parameters", "{}"),
    "Properties": ("properties", "{}"),
    "Required": ("required", "[]"),
    "Enum": ("enum", "[]"),
}
# Each of these gives the Jinja for a function with so many arguments.
_FUNCTIONS = {
    ("not", 1): "(not {})",
    ("ne", 2): "({} != {})",
    ("lt", 2): "({} < {})",
    ("le", 2): "({} <= {})",
    ("gt", 2): "({} > {})",
    ("ge", 2): "({} >= {})",
    ("len", 1): "({} | length)",
    ("index", 2): "{}[{}]",
    ("slice", 2): "{}[{}:]",
    ("slice", 3): "{}[{}:{}]",
    ("json", 1): "({} | tojson)",
    ("currentDate", 0): 'strftime_now("%Y-%m-%d")',
}


def quote(value: str | int) -> str:
    """Return a constant as a Jinja literal. Tags such as <think> stay as they are, to be found."""
    return json.dumps(value, ensure_ascii=False)


def translate_expression(expression: Expression, scope: Mapping[str, str]) -> str:
    """Return the Jinja for an expression, or raise UntranslatableError.

    `scope` gives the Jinja for "." and for each variable.
    """
    match expression:
        case Constant(value):
            return quote(value)
        case Field(owner, names):
            if not isinstance(owner, str):
                return translate_expression(owner, scope) + _look_up(names)
            if owner not in scope:
                raise UntranslatableError(f"it uses {owner[:40]} before declaring it")
            return scope[owner] + _look_up(names)
        case Call("len", [Call("slice", [whole, start])]):
            # Templates ask this for every message, so a copy would take quadratic time.
            length = translate_expression(Call("len", [whole]), scope)
            return f"({length} - {translate_expression(start, scope)})"
        case Call("index" | "len" | "slice", [Field(_, (*_, "Type")), *_]):
            raise UntranslatableError("it takes .Type as a list")
        case Call("printf", [Constant(str(form)), *values]):
            return _format(form, [translate_expression(value, scope) for value in values])
    arguments = [translate_expression(argument, scope) for argument in expression.arguments]
    return _call(expression.function, arguments)


def _look_up(names: tuple[str, ...]) -> str:
    """Return the Jinja that follows a value to take these fields from it in turn."""
    if unknown := [name for name in names if name not in _FIELDS]:
        raise UntranslatableError(f"it uses the field .{unknown[0][:40]}")
    return "".join('.get("{}", {})'.format(*_FIELDS[name]) for name in names)


def _call(function: str, arguments: list[str]) -> str:
    """Return the Jinja for a call, given the Jinja for its arguments."""
    if function in ("and", "or") and arguments:  # both languages give the operand that decides
        return f"({f' {function} '.join(arguments)})"
    if function == "eq" and len(arguments) > 1:
        return f"({arguments[0]} in [{', '.join(arguments[1:])}])"
    if function == "print":
        return f"print([{', '.join(arguments)}])"
    if form := _FUNCTIONS.get((function, len(arguments))):
        return form.format(*arguments)
    raise UntranslatableError(f"it uses `{function[:40]}` with {len(arguments)} argument(s)")


def _format(form: str, values: list[str]) -> str:
    """Return the Jinja for `printf`, given its format and the Jinja for its values."""
    parts, unused = [], values[::-1]
    for piece in re.findall(r"%\*?.?|[^%]+", form):
        if piece == "%%" or piece[0] != "%":
            parts.append(quote(piece.removeprefix("%")))
        elif piece in ("%s", "%v", "%d") and unused:
            parts.append(f"show({unused.pop()})")
        elif piece == "%*s" and len(unused) > 1:  # templates count with this, for want of `+`
            width, value = unused.pop(), unused.pop()
            parts.append(f"show({value}).rjust({width})")
        else:
            raise UntranslatableError(f"it uses {piece!r} in `printf`, or gives it no value")
    if unused:
        raise UntranslatableError("it gives `printf` too many values")
    return f"print([{', '.join(parts)}])"
