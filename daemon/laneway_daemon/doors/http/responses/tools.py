"""A request's tools are flattened: to the model, a function in a namespace is NAMESPACE.NAME."""

import re
from typing import Literal

from msgspec import Struct

from laneway_abi.protocol.requests import join_paragraphs
from laneway_daemon.doors.http.openai.conventions import keep_allowed_tools
from laneway_daemon.doors.http.translation.chats import function_tool, without_hosted_tools
from laneway_daemon.doors.http.translation.fields import Json, convert_fields


class _Function(Struct, tag="function"):
    """This is a `function` tool of /v1/responses, defined in `tools` or named in `tool_choice`."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    namespace: str | None = None


class _InputFormat(Struct):
    """This is a custom tool's `format`: any text, or a sentence of a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(Struct, tag="custom"):
    """This is a `custom` tool, which takes free text. The model sees one parameter, `input`."""

    name: str
    description: str | None = None
    format: _InputFormat | None = None
    namespace: str | None = None


class _Namespace(Struct, tag="namespace"):
    """This is a `namespace` in `tools`: functions that the model sees as NAMESPACE.NAME."""

    name: str
    tools: list[_Function | _Custom]


class _AllowedTools(Struct, tag="allowed_tools"):
    """This is a `tool_choice` of the type `allowed_tools`, which permits only some of the tools."""

    mode: Literal["auto", "required"]
    tools: list[_Function | _Custom]


class _Offer(Struct):
    """This holds the `tools` and `tool_choice` of a /v1/responses body, for `OfferedTools`."""

    tools: list[_Function | _Custom | _Namespace] = []
    tool_choice: Literal["none", "auto", "required"] | _Function | _Custom | _AllowedTools = "auto"


def full_name(namespace: str | None, name: str) -> str:
    """Return a function's name as the model sees it: NAMESPACE.NAME, or NAME with no namespace."""
    return f"{namespace}.{name}" if namespace else name


class OfferedTools:
    """This holds the tools of one /v1/responses request, flattened into a list of functions.

    The model sees a function in a namespace as NAMESPACE.NAME, and `client_name_of` maps that back
    for the response.
    """

    def __init__(self, fields: Json) -> None:
        offer = convert_fields(without_hosted_tools(fields, "namespace"), _Offer)
        self._custom: set[str] = set()
        self._choice = offer.tool_choice
        self._tools: list[Json] = []
        self._names: dict[str, Json] = {}
        for tool in offer.tools:
            namespace = tool.name if isinstance(tool, _Namespace) else None
            for function in tool.tools if isinstance(tool, _Namespace) else [tool]:
                self._add_function(namespace, function)

    def options(self) -> Json:
        """Return the request options `tools` and `tool_choice`, with the names the model sees."""
        match self._choice:
            case (
                _Function(name=name, namespace=namespace) | _Custom(name=name, namespace=namespace)
            ):
                chosen = function_tool(full_name(namespace, name))
                return {"tools": self._tools, "tool_choice": chosen}
            case _AllowedTools(mode, allowed):
                names = [full_name(tool.namespace, tool.name) for tool in allowed]
                return {"tools": keep_allowed_tools(self._tools, names), "tool_choice": mode}
            case mode:
                return {"tools": self._tools, "tool_choice": mode}

    def client_name_of(self, called: str) -> Json:
        """Return the client's `name`, and `namespace` if any, for a function the model called."""
        return self._names[called]

    def is_custom(self, called: str) -> bool:
        """Return whether the tool that the model called takes free text."""
        return called in self._custom

    def _add_function(self, namespace: str | None, function: _Function | _Custom) -> None:
        """Add a function to the model's tools under its `full_name`, and record how to map back."""
        name = full_name(namespace, function.name)
        self._names[name] = {"name": function.name}
        if namespace:
            self._names[name]["namespace"] = namespace
        if isinstance(function, _Custom):
            self._custom.add(name)
            self._tools.append(_custom_as_function(name, function))
            return
        self._tools.append(
            function_tool(
                name,
                description=function.description,
                parameters=function.parameters,
                strict=function.strict or None,
            )
        )


def _custom_as_function(name: str, tool: _Custom) -> Json:
    """Return a custom tool as a function of one string. Its description shows any grammar."""
    description, grammar = tool.description, None
    if (stated := tool.format) and stated.type == "grammar":
        grammar = stated.definition
        rule = f"Its input must follow this {stated.syntax} grammar:\n{grammar}"
        description = join_paragraphs([description, rule])
        if stated.syntax == "regex":
            escapes = {"/": r"\/", "\n": r"\n"}
            inner = re.sub(r"(?s)\\?.", lambda it: escapes.get(it[0], it[0]), grammar)
            grammar = "start: /" + re.sub(r"\A\^|(?<!\\)\$\Z", "", inner) + "/"
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string"}},
        "required": ["input"],
    }
    return function_tool(
        name, description=description, parameters=parameters, input_grammar=grammar
    )
