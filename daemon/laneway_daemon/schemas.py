"""A JSON Schema is rewritten part by part, without mistaking a property's name for a keyword."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]
DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_DIRECT = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)


def map_parts(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Return a schema with `change` applied to each schema that it directly holds."""

    def changed(part: object) -> object:
        if isinstance(part, list):
            return list(map(changed, part))
        return change(part) if isinstance(part, dict) else part

    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            mapped[keyword] = {name: changed(part) for name, part in value.items()}
        elif keyword in _DIRECT:
            mapped[keyword] = changed(value)
    return mapped


def rewrite(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Return a schema with `change` applied to every part of it, the innermost first."""
    return change(map_parts(schema, lambda part: rewrite(part, change)))


def without_empty_lists(part: Schema) -> Schema:
    """Return a part without the null or empty `properties` and null `required` of some tools."""
    if "properties" in part and part["properties"] in (None, []):
        part = part | {"properties": {}}
    return {key: value for key, value in part.items() if not (key == "required" and value is None)}
