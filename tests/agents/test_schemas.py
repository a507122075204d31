"""Schemas and grammars that llguidance cannot take as they are."""

import random
import re
from enum import StrEnum
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, StringConstraints

import laneway
from laneway_abi.protocol.options import FunctionSpec, Options, Tool
from laneway_daemon.text import channels
from laneway_daemon.text.grammar import build_grammar
from laneway_daemon.text.lark_pattern import pattern_for
from laneway_daemon.text.reasoning import Phase
from laneway_daemon.text.schema_repair import loosened
from laneway_daemon.text.tool_forms import FORMS, GPT_OSS
from tests.support.scripted import EOS, HI, byte

CLOSING = {byte(character): 3.5 for character in '"}],'} | {EOS: 5}
GOOD = {"enum": ["kept"]}
ODD_PARTS = [
    {"type": "string", "pattern": "^(?!a)b$"},
    {"type": "string", "pattern": r"\bword\b"},
    {"type": "object", "properties": None, "required": None},
    {"type": "object", "properties": []},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "number", "maximum": 1.7976931348623157e308},
    {"$ref": "#/$defs/absent"},
    {"$ref": "#/$defs/odd"},
    {"type": "dict"},
    {"type": "array", "items": {"type": "string", "pattern": "(?<=a)"}, "minItems": "1"},
]


def with_part(part):
    definitions = {"odd": {"type": "string", "pattern": "(?=a)"}, "good": GOOD}
    properties = {"good": {"$ref": "#/$defs/good"}, "odd": part}
    return {"type": "object", "properties": properties, "required": ["good"], "$defs": definitions}


@pytest.mark.parametrize("part", ODD_PARTS)
def test_a_tool_that_is_not_strict_loses_only_the_part_that_cannot_be_enforced(client, part):
    tool = {"type": "function", "function": {"name": "f", "parameters": with_part(part)}}
    result = client.chat(
        [HI], tools=[tool], tool_choice=tool, think=False, max_tokens=80, seed=1
    ).result()
    assert result.tool_calls[0].function.arguments.startswith('{"good": "kept"')


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.trigger)
def test_such_tools_and_a_grammar_compile_in_every_form(form):
    schemas = [*map(with_part, ODD_PARTS), {"properties": None, "required": None}, {"type": "dict"}]
    tools = [Tool(function=FunctionSpec(f"f{n}", parameters=it)) for n, it in enumerate(schemas)]
    tools.append(Tool(function=FunctionSpec("patch", input_grammar=PATCH)))
    tags = channels.TAGS if form == GPT_OSS else ("<think>", "</think>")
    assert build_grammar(Options(tools=tools), form, tags, Phase.REASONING).tool_form == form
    for phase in Phase:
        assert build_grammar(Options(tools=tools[:1]), form, tags, phase).grammar


def test_loosening_keeps_a_parts_other_keywords():
    odd = {"type": "string", "pattern": "(?!a)", "maxLength": 3}
    schema = {"type": "object", "patternProperties": {"(?!a)": {}}, "additionalProperties": False}
    assert loosened(schema | {"properties": {"pattern": odd}}) == {
        "type": "object",
        "properties": {"pattern": {"type": "string", "maxLength": 3}},
    }


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    lives: bool


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colours: dict[Colour, bool]
    short: dict[Annotated[str, StringConstraints(min_length=1, max_length=2)], bool]
    owners: dict[UUID, bool]
    entity: Annotated[str, Field(max_length=2, json_schema_extra={"format": "entity_id"})]
    count: Annotated[int, Field(le=2**63 - 1, ge=-(2**63))]
    tags: set[Colour]


def test_pydantics_schemas_bind_the_reply(daemon):
    schema = Home.model_json_schema() | {"additionalProperties": False}
    for name in ("Cat", "Dog"):
        schema["$defs"][name]["additionalProperties"] = False
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "home", "schema": schema, "strict": True},
    }
    body = {"messages": [HI], "response_format": wanted, "n": 8, "seed": 1, "logit_bias": CLOSING}
    choices = daemon.http("/v1/chat/completions", body | {"temperature": 1, "think": False})[2][
        "choices"
    ]
    homes = [Home.model_validate_json(choice["message"]["content"]) for choice in choices]
    assert len({type(home.pet) for home in homes}) == 2


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^(?!a)"},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"type": "array", "uniqueItems": True},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_still_refused_on_the_socket(client, schema):
    with pytest.raises(laneway.InvalidRequest, match="json_schema: it does not compile"):
        client.chat([HI], json_schema=schema).result()


PATCH = r"""
start: opening change+ "*** End" LF?   // a patch
opening: "*** Begin" LF
?change: "*** Add: " name LF ("+" /(.*)/ LF)+ -> added
    # or else
    | "*** Delete: " name LF
name: /(.+)/
%import common.LF
"""
SUMS = 'start: sum\nsum: sum "+" term | term\nterm: INT | "(" sum ")"\n%ignore " "'


@pytest.mark.parametrize(
    ("grammar", "sentences", "others"),
    [
        (PATCH, ['*** Begin\n*** Add: a\n+"x"\n+\n*** Delete: b\n*** End'], ["*** Begin\n*** End"]),
        (SUMS, ["1", "1 + 22+3", "(1+2)+3"], ["", "1+", "(1", "1 2"]),
        (
            'start: ["a".."c"] "X"i~2..3 B{,2} "\\x21"\r\nB.2: /b\\//i',
            ["bxX!", "xxxB/b/!"],
            ["x!", "dxx!"],
        ),
        ('start: "a" | \n%import common.INT -> N\nunused: N', ["a", ""], ["1"]),
    ],
)
def test_a_grammar_becomes_a_pattern_of_its_sentences(grammar, sentences, others):
    pattern = re.compile(pattern_for(grammar))
    assert [text for text in sentences + others if pattern.fullmatch(text)] == sentences


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("a: b", "'start' is not defined"),
        ('start: start "a"', "never ends"),
        ('start: ("a"', "missing"),
        ("start: %json {}", "not supported"),
        ("just words", "is no rule"),
        ("%import ->", "'start' is not defined"),
        (
            "start: a0\n"
            + "".join(f"a{n}: a{n + 1} | a{n + 1}\n" for n in range(40))
            + "a40: start",
            "over the limit",
        ),
        (
            "start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(40)) + 'a40: "x"',
            "over the limit",
        ),
    ],
)
def test_a_bad_grammar_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        pattern_for(grammar)


def test_a_damaged_grammar_gives_a_pattern_or_a_refusal():
    chance, refused = random.Random(1), 0
    for _ in range(500):
        start = chance.randrange(len(PATCH))
        damaged = (
            PATCH[:start] + chance.choice('"/()[]|:~{%-\\?') + PATCH[start + chance.randrange(9) :]
        )
        try:
            assert pattern_for(damaged).startswith("^")
        except ValueError:
            refused += 1
    assert 100 < refused < 500
