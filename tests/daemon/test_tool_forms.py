"""Each model's own form of tool call is offered, constrained, parsed and written back."""

import functools
import json
import random

import jsonschema
import pytest

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.options import FunctionSpec, Options, Tool
from laneway_abi.protocol.requests import Function, Message, ToolCall
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.template import ChatTemplate
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from tests.support import tiny
from tests.support.schemas import FLAG, SCHEMAS, TEXT, WHOLE, listed, record
from tests.support.tool_forms import MODELS, TextPath, text_files, vocabulary_of


def tool(name, parameters, **fields):
    return Tool(function=FunctionSpec(name, parameters=parameters, **fields))


FIND = tool("find", record(city=TEXT, days=WHOLE, hot=FLAG) | {"required": ["city"]})
FIND_ALL = tool("find_all", None)
TOOLS = [FIND, FIND_ALL]
QUESTION = [Message("user", "Question")]
NOTATIONS = ["Qwen3.5", "Gemma 4", "LFM2"]
THOUGHT = {"Qwen3.5": "</think>"}  # its prompt opens the reasoning
EXPECTED = [("find", {"city": 'Os"lo\n', "days": 3, "hot": True}), ("find_all", {})]
AS_JSON = json.dumps(EXPECTED[0][1])
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# Each is a reply that reasons "Hm." if it can, says "Wait." and makes the EXPECTED calls.
REPLIES = {
    "Qwen3.5": "Hm.\n</think>\n\nWait.\n\n<tool_call>\n<function=find>\n"
    '<parameter=city>\nOs"lo\n\n</parameter>\n<parameter=days>\n3\n</parameter>\n'
    "<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=find_all>\n</function>\n</tool_call>",
    "Granite 3": f'Wait.<|tool_call|>[{{"name": "find", "arguments": {AS_JSON}}}, '
    '{"name": "find_all", "arguments": {}}]',
    "SmolLM3": f'<think>\nHm.\n</think>\nWait.\n<tool_call>\n{{"name": "find", "arguments": '
    f'{AS_JSON}}}\n</tool_call>\n<tool_call>\n{{"name": "find_all", "arguments": {{}}}}\n'
    "</tool_call>",
    "Gemma 4": "<|channel>thought\nHm.\n<channel|>Wait."
    '<|tool_call>call:find{city:<|"|>Os"lo\n<|"|>,'
    "days:3,hot:true}<tool_call|><|tool_call>call:find_all{}<tool_call|>",
    "LFM2": "Wait.<|tool_call_start|>[find(city='Os\"lo\\n', days=3, hot=True), find_all()]"
    "<|tool_call_end|>",
    "Mistral": f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]find[ARGS]{AS_JSON}"
    "[TOOL_CALLS]find_all[ARGS]{}",
    "Mistral Small 3.2": f"Wait.[TOOL_CALLS]find[CALL_ID]abcdef123[ARGS]{AS_JSON}"
    "[TOOL_CALLS]find_all[ARGS]{}",
    "Mistral Nemo": f'Wait.[TOOL_CALLS][{{"name": "find", "arguments": {AS_JSON}, '
    '"id": "abcdef123"}, {"name": "find_all", "arguments": {}}]',
    "gpt-oss": f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{AS_JSON}",
}


@functools.cache
def path_of(model, as_controls=True):
    return TextPath(vocabulary_of(text_files(MODELS[model], as_controls=as_controls)))


def asked(model, **options):
    return path_of(model).ask(QUESTION, Options(**{"tools": TOOLS} | options))


def calls_in(said):
    return [(call.name, json.loads(call.arguments)) for call in said.tool_calls]


def call(name, arguments, call_id=""):
    return ToolCall(Function(name, json.dumps(arguments)), call_id)


def written(model, *calls):
    """Return a reply that makes these calls, each a name and its arguments."""
    fields = [{"id": "abcdef123", "function": {"name": n, "arguments": a}} for n, a in calls]
    text = MODELS[model].form.write(fields)
    return THOUGHT.get(model, "") + text.removeprefix("<|start|>assistant")


@pytest.mark.parametrize("model", MODELS)
def test_a_models_reply_is_allowed_and_parses_alike_however_it_is_split(model):
    assert ChatTemplate({"default": MODELS[model].template}, {}).tool_form == MODELS[model][0]
    path, reply = asked(model), REPLIES[model]
    assert path.allows(reply)
    tokens = path.encode(reply)
    said = path.parse(tokens)
    assert (said.reasoning, said.text) == ("Hm." * ("Hm." in reply), "Wait.")
    assert calls_in(said) == EXPECTED[: 1 if model == "gpt-oss" else 2]
    for size in (1, 2, 3, 7, 1000):
        assert path.parse_in_pieces(tokens, size) == said


@pytest.mark.parametrize("model", MODELS)
def test_a_cut_reply_gives_the_start_of_its_arguments_and_no_marker(model):
    path = asked(model)
    tokens = path.encode(REPLIES[model])
    whole, lengths = path.parse(tokens).tool_calls[0].arguments, set()
    for count in range(len(tokens)):
        said = path.parse(tokens[:count])
        arguments = "".join(piece.arguments for piece in said.tool_calls[:1])
        assert whole.startswith(arguments)
        assert not said.tool_calls or said.text == "Wait."
        lengths.add(len(arguments))
    assert {len('{"city": "O'), len('{"city": "Os')} <= lengths


@pytest.mark.parametrize("model", MODELS)
def test_tool_choice_and_parallel_tool_calls_hold(model):
    text = THOUGHT.get(model, "<|channel|>final<|message|>" * (model == "gpt-oss")) + "Hello"
    replies = [text, *(written(model, *c) for c in (EXPECTED[:1], EXPECTED[1:], EXPECTED))]
    several = model != "gpt-oss"
    for options, allowed in [
        ({}, [True, True, True, several]),
        ({"parallel_tool_calls": False}, [True, True, True, False]),
        ({"tool_choice": "none"}, [True, False, False, False]),
        ({"tool_choice": "required"}, [False, True, True, several]),
        ({"tool_choice": FIND_ALL}, [False, False, True, False]),
        ({"regex": "Hel+o"}, [True, True, True, several]),
        ({"regex": "Bye", "tools": []}, [False, False, False, False]),
    ]:
        path = asked(model, **options)
        assert [path.allows(reply) for reply in replies] == allowed, options
    assert not asked(model).allows(written(model, ("find", {"days": 3})))
    assert not asked(model).allows(written(model, ("lose", {})))


@pytest.mark.parametrize("model", MODELS)
def test_any_reply_within_the_grammar_has_valid_calls(model):
    rng, calls = random.Random(0), 0
    schemas = {"find": FIND.function.parameters, "find_all": record()}
    for choice in ("auto", "required"):
        path = asked(model, tool_choice=choice)
        for tokens in filter(None, (path.draw(rng) for _ in range(8))):
            said = path.parse(tokens)
            assert said == path.parse_in_pieces(tokens, 5)
            assert choice == "auto" or (said.tool_calls and not said.text)
            for name, arguments in calls_in(said):
                jsonschema.validate(arguments, schemas[name])
                calls += 1
    assert calls >= 6


NODE = record(n=WHOLE, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
VALUES = [
    *(schema for schema in SCHEMAS.values() if "$defs" not in schema),
    {},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 6},
    {"anyOf": [WHOLE | {"minimum": 50}, TEXT | {"maxLength": 3}, listed(FLAG, maxItems=1)]},
    {"type": "string", "enum": ["12", "null", "it's", "", 5]},
    {"enum": [False, 1.5, "a\n</parameter>", '<|"|>', [1], {"a": None}]},
    TEXT | {"pattern": r"^a/\d$|[|^]x", "maxLength": 5},
    TEXT | {"pattern": "(^a|b)c$", "maxLength": 4},
    TEXT | {"format": "date-time"},
    {"allOf": [TEXT, {"maxLength": 2}]},
    {"allOf": [{"$ref": "#/$defs/node"}, {"required": ["n"]}]},
    {"$ref": "#/$defs/node"},
    record(b=FLAG, A=WHOLE, c=False) | {"required": [], "additionalProperties": FLAG},
]
PARAMETERS = [
    *(record(value=value) | {"$defs": {"node": NODE}} for value in VALUES),
    {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
    {"anyOf": [record(a=WHOLE), record(a=TEXT, b=FLAG)]},
    {"type": "object"},
    record(a=TEXT | {"maxLength": 0}, b={"type": "integer", "enum": [2.0, "2"]}),
    record(a=WHOLE | {"minimum": 2, "maximum": 1}, b=record(c=False), d=FLAG) | {"required": []},
    {"required": ["a"], "properties": {"b": WHOLE}, "additionalProperties": TEXT},
    record(**{"a>b": FLAG, "c=d": TEXT, "e:f": WHOLE, "": FLAG}),
    record(**{"first name": TEXT, "first": FLAG, "größe": WHOLE}) | {"required": []},
]


@pytest.mark.parametrize("model", NOTATIONS)
def test_arguments_in_any_notation_fit_their_schema(model):
    rng = random.Random(0)
    for parameters in PARAMETERS:
        path = asked(model, tools=[only := tool("f", parameters)], tool_choice=only)
        validator = jsonschema.Draft202012Validator(
            parameters, format_checker=jsonschema.FormatChecker()
        )
        replies = list(filter(None, (path.draw(rng, THOUGHT.get(model, "")) for _ in range(3))))
        assert replies, parameters
        for tokens in replies:
            said = path.parse(tokens)
            assert said == path.parse_in_pieces(tokens, 4)
            validator.validate(calls_in(said)[0][1])


@pytest.mark.parametrize("model", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (TEXT, "12"),
        (TEXT, ""),
        (TEXT, ' {"a": [1]} it\'s \\n <b>\t🙂\n</param\n'),
        ({"type": ["string", "null"]}, None),
        ({"type": ["string", "null"]}, "null pointer"),
        ({"type": ["string", "null"]}, "12"),
        ({"type": ["string", "number"]}, -1.5),
        ({"type": ["string", "number"]}, "1.5 kg"),
        ({"type": ["string", "null"], "minLength": 2, "maxLength": 10**6}, None),
        ({"type": ["string", "null"], "minLength": 2, "maxLength": 10**6}, "long"),
        (listed(TEXT, maxItems=2**40), ["a", "b"]),
        (TEXT | {"format": "uri"}, "a:b"),
        (TEXT | {"pattern": "b+"}, "abbc"),
        ({}, {"a": [1, "x", None, {"b": False}]}),
        (listed(record(a=TEXT, b=listed(WHOLE))), [{"a": "x", "b": []}, {"a": "", "b": [1, 2]}]),
    ],
)
def test_a_value_in_the_models_own_notation_keeps_its_type(model, schema, value):
    path = asked(model, tools=[tool("f", record(value=schema))])
    reply = written(model, ("f", {"value": value}))
    assert path.allows(reply)
    assert calls_in(path.parse(path.encode(reply))) == [("f", {"value": value})]


@pytest.mark.parametrize("model", NOTATIONS)
@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, listed(TEXT, uniqueItems=True), 7])
def test_a_schema_that_cannot_be_enforced_is_refused_in_any_notation(model, schema):
    with pytest.raises(InvalidRequest, match=r"^tools \(f\): "):
        asked(model, tools=[tool("f", record(value=schema), strict=True)])


def test_gemmas_keys_come_in_the_alphabetical_order_of_its_template():
    path = asked("Gemma 4", tools=[tool("f", record(b=WHOLE, A=WHOLE))])
    assert path.allows("<|tool_call>call:f{A:1,b:2}<tool_call|>")


def test_granite_may_spell_out_its_marker():
    path, reply = asked("Granite 3"), '<tool_call>[{"name": "find_all", "arguments": {}}]'
    assert path.allows(reply)
    assert calls_in(path.parse(path.encode(reply))) == EXPECTED[1:]


def test_markers_in_a_constrained_answer_or_in_arguments_are_kept():
    text = json.dumps({"city": "<|end|>"})
    path = asked("gpt-oss", json_schema=record(city=TEXT))
    answer = path.encode(f"{ANALYSIS}<|channel|>final<|message|>{text}")
    assert path.parse(answer).text == text
    called = path.encode(written("gpt-oss", ("find", json.loads(text))))
    assert path.parse(called).tool_calls[0].arguments == text


SECOND_TURN = [
    Message("system", "Rules"),
    *QUESTION,
    Message(
        "assistant",
        "Remark",
        reasoning="Musing",
        tool_calls=[call("find", {"city": "Oslo"}, "call_1"), call("find_all", {}, "call_2")],
    ),
    Message("tool", "Rain", tool_call_id="call_1"),
    Message("tool", "Snow", tool_call_id="call_2"),
]


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["with tools", "without"])
@pytest.mark.parametrize("later", [[], [Message("user", "More")]], ids=["results", "a user too"])
@pytest.mark.parametrize("model", MODELS)
def test_a_second_turn_shows_past_calls_in_the_models_form(model, later, tools):
    path, form = path_of(model), MODELS[model].form
    tokens, prompt = path.codec.encode_chat([*SECOND_TURN, *later], tools=tools)
    for text in ("Rules", "Question", "Remark", "Oslo", "Rain", "Snow", *(m.text for m in later)):
        assert text in prompt
    assert form.trigger + form.opening + form.before_name + "find" in prompt
    assert form.before_name + "find_all" + form.after_name[0][:2] in prompt
    assert path.encode(form.trigger)[0] in tokens
    assert "You can call these tools" not in prompt
    reasoning = ("Qwen3.5", "Gemma 4", "Mistral", "gpt-oss", "SmolLM3")
    assert prompt.count("Musing") == (model in reasoning)


def test_a_result_that_a_template_would_show_as_the_users_words_is_marked(tmp_path):
    template = MODELS["SmolLM3"].template.replace("m.role", "m.role.replace('tool', 'user')")
    folder = tiny.write_text_files(tmp_path, template, MODELS["SmolLM3"].markers)
    files = TextFiles(folder, {path.name: path.read_bytes() for path in folder.iterdir()})
    prompt = Codec(TokenizerJsonVocabulary(files)).encode_chat(SECOND_TURN, tools=TOOLS)[1]
    assert "[assistant]<think>Musing</think>\nRemark\n<tool_call>" in prompt
    assert "[user]<tool_response>\nRain\n</tool_response>\n<tool_response>\nSnow" in prompt


def test_a_template_with_one_call_a_turn_gets_each_before_its_own_result():
    chat = [*SECOND_TURN[:3], *SECOND_TURN[:2:-1]]
    _, prompt = path_of("gpt-oss").codec.encode_chat(chat, tools=TOOLS)
    places = [prompt.index(text) for text in ("Oslo", "Rain", "functions.find_all", "Snow")]
    assert places == sorted(places)


def test_a_result_without_an_id_gets_the_short_id_of_its_call():
    chat = [
        *QUESTION,
        Message("assistant", tool_calls=[call("find_all", {})]),
        Message("tool", "X"),
    ]
    _, prompt = path_of("Mistral Small 3.2").codec.encode_chat(chat, tools=TOOLS)
    assert f"[tool]{prompt.partition('[CALL_ID]')[2][:9]}X" in prompt


@pytest.mark.parametrize("model", NOTATIONS)
def test_a_past_call_that_was_cut_short_still_renders(model):
    cut = Message("assistant", tool_calls=[ToolCall(Function("find", '{"city": "Osl'))])
    assert "Osl" in path_of(model).codec.encode_chat([*QUESTION, cut], tools=TOOLS)[1]


def test_a_default_that_the_template_cannot_print_becomes_text():
    level = tool("f", record(level={"enum": [1, 2], "default": 2}))
    assert "default 2" in path_of("gpt-oss").codec.encode_chat(QUESTION, tools=[level])[1]


@pytest.mark.parametrize("as_controls", [True, False], ids=["control tokens", "added tokens"])
@pytest.mark.parametrize("model", ["Granite 3", "Gemma 4", "LFM2", "Mistral", "gpt-oss"])
def test_a_forms_markers_in_a_message_or_an_argument_stay_text(model, as_controls):
    path = path_of(model, as_controls)
    markers = [m for m in MODELS[model].markers if m in "".join(MODELS[model].form.texts)]
    ids = {path.encode(marker)[0] for marker in markers}

    def marker_tokens(text):
        reply = Message("assistant", text, tool_calls=[call("find", {"city": text})])
        chat = [Message("user", text), reply, Message("tool", text)]
        return [t for t in path.codec.encode_chat(chat, tools=TOOLS)[0] if t in ids]

    assert marker_tokens("".join(markers)) == marker_tokens("plain") != []


@pytest.mark.parametrize("model", ["Qwen3.5", "gpt-oss"])
def test_a_daemon_makes_and_takes_back_a_call_in_the_models_form(daemons, tmp_path, model):
    tiny.write_checkpoint(tmp_path, tags=MODELS[model].markers)
    for name, contents in text_files(MODELS[model]).items():
        (tmp_path / name).write_bytes(contents)
    parameters = record(city=TEXT | {"maxLength": 5}, hot=FLAG)
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    closer = path_of(model).encode(path_of(model).info.reasoning_tags[1])[0]
    ask = {"tools": tools, "logit_bias": {closer: 50, 2: 60}, "seed": 0, "max_tokens": 300}
    chat = [{"role": "user", "content": "Question"}]
    with daemons.start(model=tmp_path).connect() as client:
        result = client.chat(chat, **ask, tool_choice="required").result()
        (made,) = result.tool_calls
        jsonschema.validate(json.loads(made.function.arguments), parameters)
        assert (result.text, result.finish_reason) == ("", "eos")
        chat += [result.message, {"role": "tool", "tool_call_id": made.id, "content": "Rain"}]
        after = client.chat(chat, **ask, tool_choice="none").result()
        assert (after.text, after.tool_calls, after.finish_reason) == ("", [], "eos")
