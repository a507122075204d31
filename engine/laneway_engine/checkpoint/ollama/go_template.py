"""A Modelfile's `TEMPLATE` is translated into a Jinja chat template that writes the same prompt.

Ollama runs a template that uses `.Messages` once for a chat. It runs any other once for each
exchange, with `.System`, `.Prompt` and `.Response`, and ends the last one at `.Response`.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import count

from laneway_engine.checkpoint.ollama.go_expressions import MACROS, quote, translate_expression
from laneway_engine.checkpoint.ollama.go_syntax import (
    Action,
    Block,
    Call,
    Expression,
    Field,
    Jump,
    Node,
    UntranslatableError,
    parse_template,
)

MAX_TEMPLATE_CHARACTERS = 65_536

_RESPONSE = Field(".", ("Response",))
# A variable of Jinja's own would lose its value at the end of a loop, so all are kept in `go`.
_OPENING = """\
{% set go = namespace(system="", prompt="", response="") %}
{% set think = enable_thinking | default(THINKS) %}
{% set switches = dict(
    think=think, think_level="medium" if think else "",
    is_think_set=THINKS or enable_thinking is defined) %}
"""
# Ollama merges messages of one role in a row. The daemon does so for a template that refuses them.
# The assistant's stay apart, since many templates show only one of a turn's text and tool calls.
_WHOLE_CHAT = """\
{% for message in messages[1:] %}
{% if message.role == messages[loop.index0].role and message.role in ("system", "user") %}
{{ raise_exception("two messages in a row have the same role") }}{% endif %}
{% endfor %}
{% set system = messages | selectattr("role", "eq", "system") | join("\\n\\n", "content") %}
{% set root = dict(switches, system=system, messages=messages, tools=tools or []) %}
"""
_EXCHANGE = """\
{% set root = dict(switches, system=go.system, prompt=go.prompt, response=go.response) %}
"""
_BEFORE_EXCHANGE = """\
{% for message in messages %}
{% set repeats = not loop.first and loop.previtem.role == message.role %}
{% if not repeats and (message.role == "system" and (go.prompt or go.response)
    or message.role == "user" and go.response) %}
"""
_AFTER_EXCHANGE = """\
{% set go.system = "" %}{% set go.prompt = "" %}{% set go.response = "" %}
{% endif %}
{% if message.role == "system" %}
{% set go.system = (go.system ~ "\\n\\n" if repeats else "") ~ message.content %}
{% elif message.role == "user" %}
{% set go.prompt = (go.prompt ~ "\\n\\n" if repeats else "") ~ message.content %}
{% elif message.role == "assistant" %}
{% set go.response = (go.response ~ "\\n\\n" if repeats else "") ~ message.content %}
{% endif %}
{% endfor %}
"""

Scope = ChainMap[str, str]  # the Jinja for "." and for each variable


def translate_template(source: str) -> str:
    """Return the Jinja chat template for a Go template, or raise UntranslatableError."""
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise UntranslatableError(f"it has over {MAX_TEMPLATE_CHARACTERS:,} characters")
    nodes = parse_template(source)
    used = {name for field in _fields_in(nodes) for name in field.names}
    # Ollama has a model think by default if its template can show reasoning.
    opening = MACROS + _OPENING.replace("THINKS", quote("Thinking" in used))
    if "Messages" in used:
        return opening + _WHOLE_CHAT + _Writer().write_root(nodes)
    nodes += [] if "Response" in used else [Action(_RESPONSE)]
    whole = _EXCHANGE + _Writer().write_root(nodes)
    last = _EXCHANGE + _Writer().write_root(_cut_after_response(nodes)[0])
    return opening + _BEFORE_EXCHANGE + whole + _AFTER_EXCHANGE + last


def _fields_in(parts: Sequence[Node | Expression]) -> Iterator[Field]:
    """Yield every chain of fields in these nodes or expressions, at any depth."""
    for part in parts:
        match part:
            case Block(_, head, body, otherwise):
                yield from _fields_in([head, *body, *otherwise])
            case Action(value):
                yield from _fields_in([value])
            case Call(_, arguments):
                yield from _fields_in(arguments)
            case Field(owner, _):
                yield part
                yield from () if isinstance(owner, str) else _fields_in([owner])


def _cut_after_response(nodes: list[Node]) -> tuple[list[Node], bool]:
    """Return the nodes up to the first that writes `.Response`, and whether there is one."""
    kept: list[Node] = []
    for node in nodes:
        found = isinstance(node, Action) and _RESPONSE in _fields_in([node])
        if found and node != Action(_RESPONSE):
            raise UntranslatableError("it uses .Response inside an expression")
        if isinstance(node, Block):
            body, found = _cut_after_response(node.body)
            otherwise, found = ([], True) if found else _cut_after_response(node.otherwise)
            node = node._replace(body=body, otherwise=otherwise)
        kept.append(node)
        if found:
            return kept, True
    return kept, False


class _Writer:
    """This writes the Jinja for a template's nodes, and gives each variable a name of its own."""

    def __init__(self) -> None:
        self._names = (f"go.v{number}" for number in count())

    def write_root(self, nodes: list[Node]) -> str:
        """Return the Jinja for a whole template, whose values are in the Jinja variable `root`."""
        return self._write(nodes, Scope({".": "root", "$": "root"}), in_loop=False)

    def _write(self, nodes: list[Node], scope: Scope, *, in_loop: bool) -> str:
        """Return the Jinja for nodes. The variables that they declare are added to `scope`."""
        parts = []
        for node in nodes:
            if isinstance(node, str):  # as a constant, so that Jinja never reads it as code
                parts.append(f"{{{{ {quote(node)} }}}}")
            elif isinstance(node, Block):
                parts.append(self._write_block(node, scope.new_child(), in_loop=in_loop))
            elif isinstance(node, Jump):
                if not in_loop:
                    raise UntranslatableError(f"it has a `{node.keyword}` outside any `range`")
                parts.append(f"{{% {node.keyword} %}}")
            elif node.variables:
                parts.append(self._assign(node, [translate_expression(node.value, scope)], scope))
            else:
                parts.append(f"{{{{ show({translate_expression(node.value, scope)}) }}}}")
        return "".join(parts)

    def _write_block(self, block: Block, scope: Scope, *, in_loop: bool) -> str:
        """Return the Jinja for an `if`, a `with` or a `range`."""
        value, head, is_loop = next(self._names), block.head, block.keyword == "range"
        before = f"{{% set {value} = {translate_expression(head.value, scope)} %}}"
        inner = scope.new_child()
        if is_loop:
            inner["."] = item = next(self._names)
            keys = f"{value} | sort(false, true) if {value} is mapping else range({value} | length)"
            start = f"{{% for key in ({keys}) %}}{{% set {item} = {value}[key] %}}"
            start += self._assign(head, ["key", item], inner)
            body = start + self._write(block.body, inner, in_loop=True) + "{% endfor %}"
        else:
            before += self._assign(head, [value], scope)
            inner["."] = value if block.keyword == "with" else scope["."]
            body = self._write(block.body, inner, in_loop=in_loop)
        otherwise = self._write(block.otherwise, scope.new_child(), in_loop=in_loop)
        return f"{before}{{% if {value} %}}{body}{{% else %}}{otherwise}{{% endif %}}"

    def _assign(self, action: Action, values: list[str], scope: Scope) -> str:
        """Return the Jinja that gives an action's variables, if any, the last of `values`."""
        if len(action.variables) > len(values):
            raise UntranslatableError("it sets two variables outside a `range`")
        parts = []
        for variable, value in zip(action.variables[::-1], values[::-1], strict=False):
            if action.declares:
                scope[variable] = next(self._names)
            elif not scope.get(variable, "").startswith("go."):
                raise UntranslatableError(f"it sets {variable[:40]} before declaring it")
            parts.append(f"{{% set {scope[variable]} = {value} %}}")
        return "".join(parts)
