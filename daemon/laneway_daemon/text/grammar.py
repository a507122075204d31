"""One llguidance grammar covers a whole reply: its reasoning, its answer and its tool calls."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import FunctionSpec, Options, Tool
from laneway_daemon.text.reasoning import Phase, Tags
from laneway_daemon.text.tool_forms import ToolForm

Subgrammar = dict[str, Any]  # one of the grammars in llguidance's list

_ANY = "/(?s:.*)/"
_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_LIMITS = LLParserLimits(verbose_errors=False)
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def build_grammar(options: Options, form: ToolForm | None, tags: Tags | None, phase: Phase) -> str:
    """Return the llguidance grammar, as JSON, that a request's whole reply must follow.

    `form` is the tool call syntax if tools are offered, `tags` enclose reasoning if the model
    reasons, and the reply starts in `phase`. If the grammar does not compile, raise an
    InvalidRequest that names the option at fault.
    """
    parts: dict[str, Subgrammar] = {}  # by the option that an error in each should name
    if answer := _answer_grammar(options):
        parts[answer[0]] = answer[1] | {"name": "answer"}
    rules = [f"FREE: {_ANY}"]
    start = "start: reply"
    if tags and phase == Phase.REASONING:
        start = 'start: thought "\\n"{0,2} reply'
        rules.append(f"thought[lazy]: {_ANY} {_quote_literal(tags[1])}")
    elif tags and phase == Phase.UNDECIDED:
        start = 'start: (thought "\\n"{0,2})? reply'
        rules = [
            f"OPENED: /\\s*/ {_quote_literal(tags[0])} {_ANY}",
            f"thought[lazy]: OPENED {_quote_literal(tags[1])}",
            f"FREE: {_ANY} & ~OPENED",
        ]
    if form:
        tools = _callable_tools(options)
        rules += _tool_rules(options, form, tools, answered=bool(answer))
        for index, tool in enumerate(tools):
            parts[f"tools ({tool.name})"] = _arguments_grammar(tool) | {"name": f"tool{index}"}
    else:
        rules.append("reply: @answer")

    grammar = _serialize_grammars({"lark_grammar": "\n".join([start, *rules])}, *parts.values())
    if problem := _find_compile_error(grammar):
        alone = (
            (name, _find_compile_error(_serialize_grammars(part))) for name, part in parts.items()
        )
        name, problem = next((each for each in alone if each[1]), (next(iter(parts)), problem))
        raise InvalidRequest(
            f"{name}: it does not compile: {problem[:500]}", field=name.partition(" ")[0]
        )
    return grammar


def _answer_grammar(options: Options) -> tuple[str, Subgrammar] | None:
    """Return the name and grammar of the option `json_schema`, `regex` or `grammar`, or None.

    The first of them that is set wins. GBNF is converted to Lark, or InvalidRequest is raised.
    """
    if options.json_schema is not None:
        return "json_schema", _schema_grammar(options.json_schema, strict=True)
    if options.regex is not None:
        return "regex", {"lark_grammar": f"start: /{regex_to_lark(options.regex)}/"}
    if options.grammar is None:
        return None
    source = options.grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        return "grammar", {"lark_grammar": gbnf_to_lark(source) if _GBNF.search(source) else source}
    except Exception as error:  # the converter raises plain Exceptions
        raise InvalidRequest.of_field(
            "grammar", f"it is not valid GBNF: {str(error)[:500]}"
        ) from None


def _schema_grammar(schema: dict[str, Any], *, strict: bool) -> Subgrammar:
    """Return the llguidance grammar for JSON that fits a schema, spaced as `json.dumps` does.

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
    return {"json_schema": schema | {"x-guidance": style}}


def _arguments_grammar(tool: FunctionSpec) -> Subgrammar:
    """Return the grammar of the JSON object that holds a tool's arguments."""
    schema = tool.parameters or _NO_PARAMETERS
    if schema.get("type", "object") != "object":
        raise InvalidRequest(
            f"tools ({tool.name}): its parameters must be of the type object", field="tools"
        )
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
    ):  # a function takes no argument that it does not name
        schema = schema | _NO_PARAMETERS
    return _schema_grammar(schema | {"type": "object"}, strict=bool(tool.strict))


def _callable_tools(options: Options) -> list[FunctionSpec]:
    """Return the offered tools that `tool_choice` lets the model call."""
    choice, offered = options.tool_choice, [tool.function for tool in options.tools]
    if isinstance(choice, Tool):
        return [tool for tool in offered if tool.name == choice.function.name]
    return [] if choice == "none" else offered


def _tool_rules(
    options: Options, form: ToolForm, tools: list[FunctionSpec], *, answered: bool
) -> list[str]:
    """Return the Lark rules that let a reply be text, tool calls or both, as `tool_choice` says.

    `tools` are those that may be called. `answered` means that a schema, regex or grammar
    constrains the text. Raise Unsupported if that text could not be told from a tool call.
    """
    trigger = _quote_literal(form.trigger)
    lead_up = "FREE" if form.before else "/\\s*/"
    rules = [f"TEXT: FREE & ~({lead_up} {trigger} {_ANY})"]
    if not tools:
        return [*rules, f"reply: {'@answer' if answered else 'TEXT'}"]

    bodies = [
        f"{_quote_literal(form.head(tool.name).removeprefix(form.trigger))} @tool{index}"
        for index, tool in enumerate(tools)
    ]
    several = form.before and options.parallel_tool_calls and isinstance(options.tool_choice, str)
    rules += [
        f"call: ({' | '.join(bodies)}) {_quote_literal(form.tail)}",
        "calls: call" + (f' ("\\n" {trigger} call)*' if several else ""),
    ]
    if options.tool_choice != "auto":
        return [*rules, f"reply: {trigger} calls"]
    if not answered:
        return [*rules, f"lead[lazy]: {lead_up} {trigger}", "reply: TEXT | lead calls"]
    if not form.before:
        raise Unsupported.of_field(
            "tools",
            "this model's calls are bare JSON, so they cannot be told from a constrained "
            "answer; leave one out, or set tool_choice",
        )
    return [*rules, f"reply: @answer | {trigger} calls"]


def _quote_literal(text: str) -> str:
    """Quote text as a string in a Lark grammar."""
    return json.dumps(text)


def _serialize_grammars(*parts: Subgrammar) -> str:
    """Return grammars as the JSON that llguidance takes, in which the first is the main one."""
    try:
        return json.dumps({"grammars": parts}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"a schema is not JSON: {error}") from None


def _find_compile_error(grammar: str) -> str:
    """Return llguidance's reason why a grammar does not compile, or "" if it does."""
    return LLMatcher.validate_grammar(grammar, limits=_LIMITS)
