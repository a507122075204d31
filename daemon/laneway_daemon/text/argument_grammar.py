"""A tool's schema becomes a Lark grammar for its arguments in a notation other than JSON.

llguidance compiles schemas only to JSON. So strings, lists and objects are written out here, and it
is left with the numbers and with any part that the notation cannot express, which stays JSON.
"""

import json
import re
from typing import Any

from laneway_daemon.text.lark import (
    ANY_BYTES,
    any_literal,
    either,
    find_compile_error,
    literal,
    serialize_grammars,
    styled_schema,
)
from laneway_daemon.text.notations import NUMBER, WORDS, Notation, ParameterTypes, write_json
from laneway_daemon.text.schema_variants import LIMITING, Schema, Variant, variants_of
from laneway_daemon.text.string_grammar import FORMATS, repeats, single_quoted, string_terminal

_BARE_KEY = re.compile(r"[\w$@#.-].*")
_FREE_KEY = r"""/[^\x00-\x20"'\\<>{}\[\](),:=][^\x00-\x1f"'\\<>{}\[\](),:=]*/"""
_ONLY_IN_JSON = {"patternProperties", "minProperties", "maxProperties"}
_PYTHON_DICT = Notation("{", ": ", ", ", "}", "'", pythonic=True)
# A bare string must not start as a value of another type that the parameter takes.
_STARTS = {
    "object": '"{"',
    "array": '"["',
    "number": f'/{NUMBER}/ "\\n"',
    **{kind: f'{any_literal(words)} "\\n"' for kind, words in WORDS.items()},
}


def _as_schema(variant: Variant) -> Schema:
    """Return the schema that allows a variant's values and no others."""
    kind, schema, values = variant
    return schema | {"type": kind} if values is None else {"enum": values}


class ArgumentGrammar:
    """This writes the grammar of one tool's arguments as `source`, from a schema that compiles.

    If the notation's strings are bare, `types` says what `ArgumentReader` must know to read them.
    """

    def __init__(self, schema: Schema, notation: Notation, *, strict: bool) -> None:
        self._root, self._notation, self._strict = schema, notation, strict
        self._names: dict[str, str] = {}  # of the rules and terminals, by their bodies
        self._containers: dict[tuple[int, str], str] = {}  # their rules, by schema and type
        self._rules: list[str] = []
        self.types: ParameterTypes = {}
        self.source = "\n".join([f"start: {self._arguments()}", *self._rules])

    def _arguments(self) -> str:
        """Return the expression for all of the arguments."""
        notation = self._notation
        if notation.opening == "{":
            return self._value(self._root) or self._json(self._root)
        match variants_of(self._root, self._root):
            case [Variant("object", schema, None)] if self._can_write(schema, notation):
                return self._object(schema, notation)
        return f"{literal(notation.opening)} {self._json(self._root)} {literal(notation.closing)}"

    def _can_write(self, schema: Schema, notation: Notation) -> bool:
        """Return whether an object's keywords and keys can all be expressed in a notation."""
        keys = [*schema.get("properties", ()), *schema.get("required", ())]
        return not schema.keys() & _ONLY_IN_JSON and (
            notation is _PYTHON_DICT
            or all(_BARE_KEY.fullmatch(key) and notation.after_key[0] not in key for key in keys)
        )

    def _object(self, schema: Schema, notation: Notation) -> str:
        """Return the expression for an object, whose listed members come in one order."""
        listed, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        members = listed | {key: others for key in required if key not in listed}
        keys = sorted(members, key=str.lower) if notation.sorts_keys else list(members)
        separator = literal(notation.separator)

        # `first` matches the members from a key on, and `rest` does so after an earlier member.
        first = rest = ""
        if others is not False and ("additionalProperties" in schema or not listed):
            free = f"{_FREE_KEY} & ~{any_literal(keys)}" if keys else _FREE_KEY
            quoted = [f"{quote} ({free}) {quote}" for quote in map(literal, "\"'")]
            spelling = either(quoted) if notation is _PYTHON_DICT else f"({free})"
            if member := self._member("", spelling, others, notation):
                rest = self._rule(f"({separator} {member})*")
                first = self._rule(f"({member} {rest})?")
        needed = set(required)
        for key in reversed(keys):
            spellings = [write_json(key), single_quoted(key)] if notation is _PYTHON_DICT else [key]
            if not (member := self._member(key, any_literal(spellings), members[key], notation)):
                continue
            if key in needed:
                first, rest = f"{member} {rest}", f"{separator} {member} {rest}"
            else:
                first, rest = either([f"{member} {rest}", first]), f"({separator} {member})? {rest}"
            first, rest = self._rule(first), self._rule(rest)
        return f"{literal(notation.opening)} {first} {literal(notation.closing)}"

    def _member(self, key: str, spelling: str, schema: object, notation: Notation) -> str:
        """Return the rule for a key and its value, or "" if the schema allows no value."""
        value = self._value(schema) if notation.quote else self._bare_value(key, schema)
        label = f"{literal(notation.before_key)} {spelling} {literal(notation.after_key)}"
        return value and self._rule(f"{self._terminal(label)} {value}")

    def _value(self, schema: object) -> str:
        """Return the expression for a value whose strings have quotes, or "" if none is allowed."""
        variants = self._variants_of(schema)
        return self._json(schema) if variants is None else either(map(self._variant, variants))

    def _variants_of(self, schema: object) -> list[Variant] | None:
        """Return a schema's variants that some value fits, or None if it must stay whole."""
        variants = variants_of(schema, self._root)
        if variants is None:
            return None if self._is_possible(schema) else []
        return [
            each
            for each in variants
            if each.schema is self._root
            or not each.schema.keys() & LIMITING
            or self._is_possible(_as_schema(each))
        ]

    def _is_possible(self, schema: object) -> bool:
        """Return whether any value fits a part of the schema. An optional part may allow none."""
        return not find_compile_error(serialize_grammars({"json_schema": self._detach(schema)}))

    def _bare_value(self, key: str, schema: object) -> str:
        """Return the expression for a value whose string is bare, and note the key's types."""
        notation, variants = self._notation, self._variants_of(schema)
        end = literal(notation.after_value)
        strings = [self._string(each) for each in variants or () if each.type == "string"]
        if variants is None or not all(strings):
            self.types[key] = []
            return f"{self._json(schema)} {end}"
        types = self.types[key] = sorted({v.type.replace("integer", "number") for v in variants})
        choices = [f"{self._variant(each)} {end}" for each in variants if each.type != "string"]
        if strings:
            text = either(strings)
            if starts := either(_STARTS[kind] for kind in types if kind != "string"):
                text += f" & ~({starts} {ANY_BYTES})"
            rest = notation.after_value.removeprefix(notation.string_end)
            choices.append(f"{self._terminal(text)} {literal(rest)}")
        return either(choices)

    def _variant(self, variant: Variant) -> str:
        """Return the expression for the values of one type."""
        kind, schema, values = variant
        if kind in WORDS:
            allowed = {str(value).lower() for value in values or (True, False, None)} | {"null"}
            return any_literal(word for word in WORDS[kind] if word.lower() in allowed)
        as_json = _as_schema(variant)
        if kind == "string":
            text = self._string(variant)
            choices = [self._terminal(text)] if text else []
            if self._notation.pythonic or not text:
                choices.append(self._json(as_json))
            return either(choices)
        if kind not in ("array", "object") or values is not None or not self._notation.quote:
            return self._json(as_json)
        if (key := (id(schema), kind)) not in self._containers:  # a schema may contain itself
            name = self._containers[key] = f"container{len(self._containers)}"
            self._rules.append(f"{name}: {self._container(schema, kind) or self._json(as_json)}")
        return self._containers[key]

    def _container(self, schema: Schema, kind: str) -> str:
        """Return the expression for a list or an object in a value, or "" if it must be JSON."""
        if kind == "object":
            notation = _PYTHON_DICT if self._notation.pythonic else self._notation
            return self._object(schema, notation) if self._can_write(schema, notation) else ""
        items, fewest, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
        if "prefixItems" in schema or isinstance(items, list) or most == 0:
            return ""
        if not (item := self._value(items)):
            return ""
        more = repeats(max(fewest - 1, 0), None if most is None else most - 1)
        later = f"({literal(self._notation.separator)} {item}){more}" if most != 1 else ""
        return f'"[" ({item} {later}){"" if fewest else "?"} "]"'

    def _string(self, variant: Variant) -> str:
        """Return the terminal expression for a string, or "" if only JSON can be held to it."""
        if self._strict and variant.schema.get("format", "date") not in FORMATS:
            return ""
        return string_terminal(variant, self._notation) or ""

    def _json(self, schema: object) -> str:
        """Return the rule for JSON that fits a part of the schema."""
        return self._rule(f"%json {json.dumps(self._detach(schema))}")

    def _detach(self, schema: Any) -> Schema:
        """Return a part of the schema as one that llguidance can compile by itself."""
        if isinstance(schema, dict):  # notes would only keep equal parts from sharing a rule
            schema = {key: schema[key] for key in schema if key not in ("description", "title")}
        if '"$ref": "#' in json.dumps(schema):  # its references lead into the whole schema
            both = json.dumps({"allOf": [schema], "$defs": {"root": self._root}})
            schema = json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return styled_schema(schema, strict=self._strict)

    def _rule(self, body: str, kind: str = "part") -> str:
        """Return the name of the rule with this body, which is added if it is new."""
        if body not in self._names:
            self._names[body] = f"{kind}{len(self._names)}"
            self._rules.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _terminal(self, body: str) -> str:
        """Return the name of the terminal with this body, which is matched as one lexeme."""
        return self._rule(body, "PART")
