"""A request's tools are flattened: to the model, a function in a namespace is NAMESPACE.NAME."""

from typing import Literal

from msgspec import Struct

from laneway_daemon.doors.http.openai.conventions import keep_allowed_tools
from laneway_daemon.doors.http.translation.chats import function_tool
from laneway_daemon.doors.http.translation.fields import Json, convert_fields


class _Function(Struct, tag="function"):
    """A function is a tool that is offered, or that a tool choice refers to."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    namespace: str | None = None


class _Namespace(Struct, tag="namespace"):
    """A namespace offers several functions under one name."""

    name: str
    tools: list[_Function]


class _AllowedTools(Struct, tag="allowed_tools"):
    """This tool choice limits the model to some of the tools."""

    mode: Literal["auto", "required"]
    tools: list[_Function]


class _Offer(Struct):
    """The offer is the two fields of a body that are about tools."""

    tools: list[_Function | _Namespace] = []
    tool_choice: Literal["none", "auto", "required"] | _Function | _AllowedTools = "auto"


def full_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a function."""
    return f"{namespace}.{name}" if namespace else name


class OfferedTools:
    """The offered tools are a request's functions, named for both the model and the client."""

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
        """Return the socket's options for the tools and the choice among them."""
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
        """Return the fields by which the client knows the function that the model called."""
        return self._names[called]

    def _add_function(self, namespace: str | None, function: _Function) -> None:
        """Offer a function to the model under its full name, and remember the client's name."""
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
