"""A request's tools are flattened: to the model, a function in a namespace is NAMESPACE.NAME."""

from typing import Literal

from msgspec import Struct

from laneway_daemon.doors.http.openai.conventions import keep_allowed_tools
from laneway_daemon.doors.http.translation.chats import function_tool
from laneway_daemon.doors.http.translation.fields import Json, convert_fields


class _Function(Struct, tag="function"):
    """This is a `function` tool of /v1/responses, defined in `tools` or named in `tool_choice`."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    namespace: str | None = None


class _Namespace(Struct, tag="namespace"):
    """This is a `namespace` in `tools`: functions that the model sees as NAMESPACE.NAME."""

    name: str
    tools: list[_Function]


class _AllowedTools(Struct, tag="allowed_tools"):
    """This is a `tool_choice` of the type `allowed_tools`, which permits only some of the tools."""

    mode: Literal["auto", "required"]
    tools: list[_Function]


class _Offer(Struct):
    """This holds the `tools` and `tool_choice` of a /v1/responses body, for `OfferedTools`."""

    tools: list[_Function | _Namespace] = []
    tool_choice: Literal["none", "auto", "required"] | _Function | _AllowedTools = "auto"


def full_name(namespace: str | None, name: str) -> str:
    """Return a function's name as the model sees it: NAMESPACE.NAME, or NAME with no namespace."""
    return f"{namespace}.{name}" if namespace else name


class OfferedTools:
    """This holds the tools of one /v1/responses request, flattened into a list of functions.

    The model sees a function in a namespace as NAMESPACE.NAME, and `client_name_of` maps that back
    for the response.
    """

    def __init__(self, fields: Json) -> None:
        offer = convert_fields(fields, _Offer)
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
            case _Function(name=name, namespace=namespace):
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

    def _add_function(self, namespace: str | None, function: _Function) -> None:
        """Add a function to the model's tools under its `full_name`, and record how to map back."""
        name = full_name(namespace, function.name)
        self._names[name] = {"name": function.name}
        if namespace:
            self._names[name]["namespace"] = namespace
        self._tools.append(
            function_tool(
                name,
                description=function.description,
                parameters=function.parameters,
                strict=function.strict or None,
            )
        )
