"""One llguidance grammar covers a whole reply: its reasoning, its answer and its tool calls."""

import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from laneway_abi.errors import InvalidRequest, Unsupported
from laneway_abi.protocol.options import FunctionSpec, Options, Tool
from laneway_daemon.schemas import Schema, without_empty_lists
from laneway_daemon.text import channels
from laneway_daemon.text.argument_grammar import ArgumentGrammar
from laneway_daemon.text.lark import (
    ANY,
    Subgrammar,
    any_literal,
    either,
    find_compile_error,
    literal,
    serialize_grammars,
    styled_schema,
    without,
)
from laneway_daemon.text.lark_pattern import pattern_for
from laneway_daemon.text.messages import BuiltGrammar
from laneway_daemon.text.notations import ParameterTypes
from laneway_daemon.text.reasoning import Phase, Tags
from laneway_daemon.text.schema_repair import compiles, loosened, restated
from laneway_daemon.text.tool_forms import GPT_OSS, ID, ID_PATTERN, ToolForm

_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs"}
_NO_PARAMETERS: Schema = {"type": "object", "additionalProperties": False}


def build_grammar(
    options: Options, form: ToolForm | None, tags: Tags | None, phase: Phase
) -> BuiltGrammar:
    """Return the llguidance grammar that a request's whole reply must follow.

    `form` is the tool call syntax if tools are offered, `tags` enclose reasoning if the model
    reasons, and the reply starts in `phase`. If the grammar does not compile, raise an
    InvalidRequest that names the option at fault.
    """
    parts: dict[str, Subgrammar] = {}  # by the option that an error in each should name
    if answer := _answer_grammar(options):
        parts[answer[0]] = answer[1] | {"name": "answer"}
    tools = _callable_tools(options) if form else []
    types: dict[str, ParameterTypes] = {}
    for index, tool in enumerate(tools):
        assert form
        part, written_types = _tool_grammar(tool, form)
        parts[f"tools ({tool.name})"] = part | {"name": f"tool{index}"}
        if written_types is not None:
            types[tool.name] = written_types
    rules = _reasoning_rules(tags, phase, form)
    if form == GPT_OSS and tags and phase == Phase.ANSWER:  # a final message is continued
        rules, tools = (
            [*rules, "reply: REST", f"REST: {without(any_literal(channels.MARKERS))}"],
            [],
        )
    else:
        rules += _reply_rules(options, form, tools, answered=bool(answer))
    grammar = serialize_grammars({"lark_grammar": "\n".join(rules)}, *parts.values())
    if problem := find_compile_error(grammar):
        _check_parts(parts)
        raise _refusal(next(iter(parts)), problem)
    return BuiltGrammar(grammar, form if tools else None, types)


def _tool_grammar(tool: FunctionSpec, form: ToolForm) -> tuple[Subgrammar, ParameterTypes | None]:
    """Return the grammar of a tool's arguments, and their types if the form has a notation.

    It is from the most exact schema that compiles. Raise InvalidRequest if there is none.
    """
    strict, problem = bool(tool.strict or tool.input_grammar), ""
    for schema in _schemas_to_try(tool):
        part = _schema_grammar(schema, strict=strict)
        # This comes first in every form, so that a schema is refused alike in all.
        if problem := find_compile_error(serialize_grammars(part)):
            continue
        if not form.notation:
            return part, None
        written = ArgumentGrammar(schema, form.notation, strict=strict)
        part = {"lark_grammar": written.source}
        if not (problem := find_compile_error(serialize_grammars(part))):
            return part, written.types
    raise _refusal(f"tools ({tool.name})", problem)


def _schemas_to_try(tool: FunctionSpec) -> Iterator[Schema]:
    """Yield schemas for a tool's arguments. Only a tool that is not strict gets looser ones."""
    if tool.input_grammar is not None:
        try:
            text = {"type": "string", "pattern": pattern_for(tool.input_grammar)}
        except ValueError as error:
            raise _refusal(f"tools ({tool.name})", f"its grammar is not valid: {error}") from None
        yield _NO_PARAMETERS | {"properties": {"input": text}, "required": ["input"]}
        return
    yield (schema := _arguments_schema(tool))
    yield (schema := restated(schema))
    if not tool.strict:
        yield loosened(schema)
        yield {"type": "object"}


def _check_parts(parts: dict[str, Subgrammar]) -> None:
    """Raise InvalidRequest for the first of these grammars that does not compile by itself."""
    for name, part in parts.items():
        if problem := find_compile_error(serialize_grammars(part)):
            raise _refusal(name, problem)


def _refusal(name: str, problem: str) -> InvalidRequest:
    """Return the error which says that the option `name` does not compile, and why."""
    return InvalidRequest(
        f"{name}: it does not compile: {problem[:500]}", field=name.partition(" ")[0]
    )


def _reasoning_rules(tags: Tags | None, phase: Phase, form: ToolForm | None) -> list[str]:
    """Return the Lark rules for all that precedes `reply`, and FREE for the text within it."""
    if not tags or phase == Phase.ANSWER:
        return ["start: reply", f"FREE: {ANY}"]
    opening, closing = map(literal, tags)
    if tags == channels.TAGS:
        thought = "body" if phase == Phase.REASONING else f"({opening} body)?"
        final = "" if form == GPT_OSS else any_literal(channels.FINALS)
        return [
            f"start: {thought} {final} reply",
            f"body: BODY {literal(channels.START)}",
            f"BODY: FREE {closing}",
            f"FREE: {without(any_literal(channels.MARKERS))}",
        ]
    if phase == Phase.REASONING:
        return [
            'start: thought "\\n"{0,2} reply',
            f"thought[lazy]: {ANY} {closing}",
            f"FREE: {ANY}",
        ]
    return [
        'start: (thought "\\n"{0,2})? reply',
        f"OPENED: /\\s*/ {opening} {ANY}",
        f"thought[lazy]: /[ \\n]{{0,4}}/ {opening} {ANY} {closing}",
        f"FREE: {ANY} & ~OPENED",
    ]


def _answer_grammar(options: Options) -> tuple[str, Subgrammar] | None:
    """Return the name and grammar of the option `json_schema`, `regex` or `grammar`, or None.

    The first of them that is set wins. GBNF is converted to Lark, or InvalidRequest is raised.
    """
    if options.json_schema is not None:
        schema = options.json_schema
        schema = schema if compiles(schema, strict=True) else restated(schema)
        return "json_schema", _schema_grammar(schema, strict=True)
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
    """Return the llguidance grammar for JSON that fits a schema."""
    return {"json_schema": styled_schema(schema, strict=strict)}


def _arguments_schema(tool: FunctionSpec) -> dict[str, Any]:
    """Return the schema of the object that holds a tool's arguments."""
    schema = without_empty_lists(tool.parameters or _NO_PARAMETERS)
    if tool.strict and schema.get("type", "object") != "object":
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
    return schema | {"type": "object"}


def _callable_tools(options: Options) -> list[FunctionSpec]:
    """Return the offered tools that `tool_choice` lets the model call."""
    choice, offered = options.tool_choice, [tool.function for tool in options.tools]
    if isinstance(choice, Tool):
        return [tool for tool in offered if tool.name == choice.function.name]
    return [] if choice == "none" else offered


def _reply_rules(
    options: Options, form: ToolForm | None, tools: list[FunctionSpec], *, answered: bool
) -> list[str]:
    """Return the Lark rules that let a reply be text, tool calls or both, as `tool_choice` says.

    `tools` are those that may be called. `answered` means that a schema, regex or grammar
    constrains the text. Raise Unsupported if that text could not be told from a tool call.
    """
    if not form:
        return ["reply: @answer"]
    trigger, triggers = literal(form.trigger), any_literal(form.triggers)
    lead_up = "/\\s*/" if form.is_bare else "FREE"
    rules = [f"TEXT: FREE & ~({lead_up} {triggers} {ANY})", f"lead[lazy]: {lead_up} {triggers}"]
    text, lead = ("@answer", triggers) if answered else ("TEXT", "lead")
    if form == GPT_OSS:  # a header says whether text or a call follows
        text, trigger = f"{any_literal(channels.FINALS)} {text}", any_literal(channels.ADDRESSES)
        lead = trigger if answered else f"({literal(channels.REMARK)} body)? {trigger}"
    if not tools:
        return [*rules, f"reply: {text}"]

    rules += _call_rules(options, form, tools)
    if options.tool_choice != "auto":
        return [*rules, f"reply: {trigger} calls"]
    if answered and form.is_bare:
        raise Unsupported.of_field(
            "tools",
            "this model's calls are bare JSON, so they cannot be told from a constrained "
            "answer; leave one out, or set tool_choice",
        )
    return [*rules, f"reply: {text} | {lead} calls"]


def _call_rules(options: Options, form: ToolForm, tools: list[FunctionSpec]) -> list[str]:
    """Return the Lark rules for `calls`, which is all that follows a reply's first trigger."""
    after_name = "AFTER_NAME" if any(form.after_name) else ""
    after_arguments = "AFTER_ARGUMENTS" if any(form.after_arguments) else ""
    bodies = (
        f"{literal(form.before_name + tool.name)} {after_name} @tool{index}"
        for index, tool in enumerate(tools)
    )
    several = (
        form.separator and options.parallel_tool_calls and isinstance(options.tool_choice, str)
    )
    later = f"({literal(form.separator or '')} call)*" if several else ""
    rules = [
        f"call: {either(bodies)} {after_arguments}",
        f"calls: {literal(form.opening)} call {later} {literal(form.closing)}",
    ]
    for name, texts in ((after_name, form.after_name), (after_arguments, form.after_arguments)):
        if name:
            spellings = (f" /{ID_PATTERN}/ ".join(map(literal, text.split(ID))) for text in texts)
            rules.append(f"{name}: {either(spellings)}")
    return rules
