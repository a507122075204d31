"""A JSON Schema is taken apart into variants, each of which allows values of one type."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

_ANYTHING: Schema = {}
_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
_TYPE_OF = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_BRANCHING = {"$ref", "anyOf", "oneOf", "allOf"}
_LISTING = {"enum", "const"}
LIMITING = {
    *("minLength", "maxLength", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties", "patternProperties"),
    *("minProperties", "maxProperties"),
}


class Variant(NamedTuple):
    """This is the part of a schema that applies to the values of one JSON type."""

    type: str
    schema: Schema
    values: list[Any] | None = None  # if the schema lists them


class _Entangled(Exception):
    """The schema's keywords limit one another, so its variants cannot be listed one by one."""


def variants_of(schema: object, root: Schema) -> list[Variant] | None:
    """Return the variants of a part of `root`, following its references and alternatives.

    Return None if it combines schemas in a way that only llguidance can work out, as `allOf` does.
    """
    try:
        return list(_walk(schema, root, _TYPES, set()))
    except _Entangled:
        return None


def _walk(
    schema: object, root: Schema, types: frozenset[str], seen: set[tuple[int, frozenset[str]]]
) -> Iterator[Variant]:
    """Yield a schema's variants that are of `types`. `seen` keeps a cycle from being followed."""
    if schema is False or (id(schema), types) in seen:
        return
    seen.add((id(schema), types))
    schema = schema if isinstance(schema, dict) else _ANYTHING
    if stated := schema.get("type"):
        named = {stated} if isinstance(stated, str) else set(stated)
        types &= named | ({"integer"} if "number" in named else set())
    deciding = schema.keys() & (_BRANCHING | _LISTING)
    if not deciding:
        types -= {"integer"} if "number" in types else set()
        yield from (Variant(kind, schema) for kind in sorted(types))
        return
    if len(deciding) > 1 or schema.keys() & LIMITING or len(schema.get("allOf", ())) > 1:
        raise _Entangled
    (keyword,) = deciding
    if keyword in _LISTING:
        by_type: dict[str, list[Any]] = {}
        for value in schema["enum"] if keyword == "enum" else [schema["const"]]:
            is_whole = isinstance(value, float) and value.is_integer()
            by_type.setdefault("integer" if is_whole else _TYPE_OF[type(value)], []).append(value)
        yield from (Variant(kind, schema, by_type[kind]) for kind in by_type if kind in types)
        return
    for branch in [_resolve(schema["$ref"], root)] if keyword == "$ref" else schema[keyword]:
        yield from _walk(branch, root, types, seen)


def _resolve(reference: str, root: Schema) -> object:
    """Return the part of `root` to which a JSON pointer such as #/$defs/node leads."""
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise _Entangled
    part: Any = root
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            part = part[int(key) if isinstance(part, list) else key]
    except (LookupError, ValueError, TypeError):
        raise _Entangled from None
    return part
