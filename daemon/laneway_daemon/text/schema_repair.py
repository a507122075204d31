"""A schema that llguidance cannot compile is put another way, or for some tools is loosened."""

import re
from functools import lru_cache, partial
from typing import Any

from laneway_daemon.schemas import DEFINITIONS, Schema, map_parts, rewrite, without_empty_lists
from laneway_daemon.text.lark import find_compile_error, serialize_grammars, styled_schema

_LARGEST = 2**53 - 1  # llguidance reads a bound as a float
_PATTERNS = {  # for formats that a mapping's keys may have; a date is never a leap day
    "uuid": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "date": "^[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)$",
}


def compiles(schema: Schema, *, strict: bool) -> bool:
    """Return whether llguidance can hold a reply to a schema."""
    part = {"json_schema": styled_schema(schema, strict=strict)}
    return not find_compile_error(serialize_grammars(part))


def restated(schema: Schema) -> Schema:
    """Return a schema in keywords that can be enforced, as far as there are such.

    Whatever fits the result fits the original.
    """
    changes = (without_empty_lists, _without_annotations, _within_floats)
    for change in (
        *changes,
        partial(_names_as_properties, schema),
        partial(_tags_required, schema),
    ):
        schema = rewrite(schema, change)
    return schema


def loosened(schema: Schema) -> Schema:
    """Return a schema without the keywords that keep it from compiling, and with all the rest."""
    stated = {key: schema[key] for key in DEFINITIONS if isinstance(schema.get(key), dict)}
    definitions: Schema = {key: dict.fromkeys(named, True) for key, named in stated.items()}

    def loosen(part: Schema) -> Schema:
        if compiles(definitions | part, strict=False):
            return part
        kept: Schema = {}
        for keyword, value in map_parts(part, loosen).items():
            if compiles(definitions | kept | {keyword: value}, strict=False):
                kept[keyword] = value
        if (part.keys() - kept.keys()) & {"properties", "patternProperties"}:
            kept.pop("additionalProperties", None)  # which would now forbid those too
        return kept

    definitions = map_parts(stated, loosen)
    return (
        loosen({key: value for key, value in schema.items() if key not in DEFINITIONS})
        | definitions
    )


@lru_cache(256)
def _is_known_format(name: str) -> bool:
    """Return whether llguidance enforces a string's `format`."""
    return compiles({"type": "string", "format": name}, strict=True)


def _without_annotations(part: Schema) -> Schema:
    """Drop what asserts nothing: an unknown `format`, and `uniqueItems` that is false."""
    is_idle = {"uniqueItems": part.get("uniqueItems") is False}
    is_idle["format"] = isinstance(name := part.get("format"), str) and not _is_known_format(name)
    return {keyword: value for keyword, value in part.items() if not is_idle.get(keyword)}


def _within_floats(part: Schema) -> Schema:
    """Draw in the bounds that come from a language's types, such as those of int64."""
    part = dict(part)
    for keywords, sign in (
        (("maximum", "exclusiveMaximum"), 1),
        (("minimum", "exclusiveMinimum"), -1),
    ):
        for keyword in keywords:
            if isinstance(bound := part.get(keyword), int | float) and sign * bound > _LARGEST:
                part[keyword] = sign * _LARGEST
    return part


def _names_as_properties(root: Schema, part: Schema) -> Schema:
    """Restate the `propertyNames` of a mapping as its `properties` or its `patternProperties`."""
    names = _followed(root, part.get("propertyNames"))
    is_mapping = not part.keys() & {"properties", "patternProperties", "required"}
    if not (isinstance(names, dict) and is_mapping):
        return part
    if pattern := _PATTERNS.get(str(names.get("format"))):
        names = {"pattern": pattern}
    limits = names.keys() - {"type", "title", "description"}
    rest = {keyword: value for keyword, value in part.items() if keyword != "propertyNames"}
    values, closed = part.get("additionalProperties", True), rest | {"additionalProperties": False}
    listed = names.get("enum", [names.get("const")])
    if not limits:
        return rest
    if limits in ({"enum"}, {"const"}) and isinstance(listed, list):
        return closed | {"properties": {name: values for name in listed if isinstance(name, str)}}
    if limits == {"pattern"} and isinstance(names["pattern"], str):
        return closed | {"patternProperties": {names["pattern"]: values}}
    if limits <= {"minLength", "maxLength"}:
        pattern = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        return closed | {"patternProperties": {pattern: values}}
    return part


def _tags_required(root: Schema, part: Schema) -> Schema:
    """Restate a `oneOf` as an `anyOf`, if one property, once it is required, tells them apart."""
    if not isinstance(stated := part.get("oneOf"), list) or not stated or "anyOf" in part:
        return part
    tags = [_tags_of(root, _followed(root, branch)) for branch in stated]
    for name in tags[0]:
        values = [repr(value) for each in tags for value in each.get(name, ())]
        if all(name in each for each in tags) and len(set(values)) == len(values):
            branches = [{"allOf": [branch, {"required": [name]}]} for branch in stated]
            return {key: part[key] for key in part if key != "oneOf"} | {"anyOf": branches}
    return part


def _tags_of(root: Schema, branch: object) -> dict[str, list[Any]]:
    """Return those properties of an object's schema that list their values, with the values."""
    is_object = isinstance(branch, dict) and branch.get("type") == "object"
    stated = branch.get("properties") if is_object and isinstance(branch, dict) else None
    tags: dict[str, list[Any]] = {}
    for name, schema in stated.items() if isinstance(stated, dict) else ():
        if isinstance(schema := _followed(root, schema), dict):
            listed = [schema["const"]] if "const" in schema else schema.get("enum")
            tags |= {name: listed} if isinstance(listed, list) else {}
    return tags


def _followed(root: Schema, part: object) -> object:
    """Return the definition to which a part refers, or else the part itself."""
    reference = part.get("$ref") if isinstance(part, dict) else None
    if not (found := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(reference))):
        return part
    return named.get(found[2]) if isinstance(named := root.get(found[1]), dict) else None
