"""Tool calls, from the prompt that offers them to the results that come back."""

import json
import random

import jsonschema
import pytest

import laneway
from laneway_abi.protocol.answers import Chunk
from laneway_daemon.text.tool_calls import CallParser
from laneway_daemon.text.tool_forms import HERMES, LLAMA_3
from tests.support import tiny
from tests.support.schemas import TEXT, WHOLE, record


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, "parameters": record(**fields)}}


WEATHER = tool("weather", city=TEXT | {"maxLength": 12})
ADD = tool("add", a=WHOLE | {"minimum": 0, "maximum": 99}, b=WHOLE | {"minimum": 0, "maximum": 99})
TOOLS = [WEATHER, ADD]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def check(call):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def parse(form, pieces, *, must_call=False):
    parser, chunk = CallParser(form, b"salt", must_call=must_call), Chunk(0, "", [])
    text = "".join(parser.feed(piece, chunk) for piece in pieces) + parser.finish()
    return text, [(call.index, call.name, call.arguments) for call in chunk.tool_calls]


AWKWARD = json.dumps({"a": '}"\\ </tool_call> {', "b": {"name": "x", "c": [{}]}})


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (HERMES, "a < b <tool_cal", "a < b <tool_cal", []),
        (
            HERMES,
            f"Wait.\n{HERMES.head('f')}{AWKWARD}{HERMES.tail}\n{HERMES.head('g')}{{}}{HERMES.tail}",
            "Wait.",
            [(0, "f", AWKWARD), (1, "g", "{}")],
        ),
        (HERMES, HERMES.head("f") + '{"a": "b', "", [(0, "f", '{"a": "b')]),
        (HERMES, 'So <tool_call>\n{"name": "f', "So", []),
        (LLAMA_3, f" {LLAMA_3.head('f')}{AWKWARD}}}", "", [(0, "f", AWKWARD)]),
        (LLAMA_3, 'Use {"name": "f", "x": {}}', 'Use {"name": "f", "x": {}}', []),
    ],
    ids=["no call", "two", "cut in the arguments", "cut in the name", "bare", "JSON in prose"],
)
def test_calls_parse_alike_wherever_tokens_end(form, reply, text, calls):
    rng = random.Random(0)
    for count in (0, 3, 9, len(reply)):
        cuts = sorted(rng.sample(range(len(reply)), count))
        pieces = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(form, pieces) == (text, calls)


def test_a_required_call_is_made_and_its_pieces_join(client):
    stream = client.chat(QUESTION, tools=TOOLS, tool_choice="required", seed=1, max_tokens=200)
    pieces = [piece for delta in stream for piece in delta.tool_calls]
    result = stream.result()
    first = result.tool_calls[0]
    check(first)
    assert result.text == ""
    assert (pieces[0].id, pieces[0].name) == (first.id, first.function.name)
    assert len(pieces) > 2
    assert "".join(p.arguments for p in pieces if p.index == 0) == first.function.arguments


def test_a_named_tool_is_called_once(client):
    result = client.chat(QUESTION, tools=TOOLS, tool_choice=ADD).result()
    assert [call.function.name for call in result.tool_calls] == ["add"]
    check(result.tool_calls[0])


def test_parallel_calls_have_distinct_ids_and_can_be_turned_off(client):
    eager = {"tools": [ADD], "tool_choice": "required", "logit_bias": {2: -100}, "max_tokens": 90}
    result = client.chat(QUESTION, **eager).result()
    assert result.finish_reason == "length"
    assert len({call.id for call in result.tool_calls}) == len(result.tool_calls) >= 2
    assert len(client.chat(QUESTION, **eager, parallel_tool_calls=False).result().tool_calls) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [ADD, ADD]}, "^tools: .*same name"),
        ({"tools": [ADD], "tool_choice": WEATHER}, "^tool_choice: 'weather' is not among"),
        ({"tool_choice": "required"}, "^tool_choice: .*no tools"),
        (
            {
                "tools": [
                    {"function": tool("f", a={"$ref": "#/nowhere"})["function"] | {"strict": True}}
                ]
            },
            r"^tools \(f\): ",
        ),
        ({"tools": [tool('a"b')]}, r"^tools\[0\].function.name: "),
    ],
)
def test_bad_tools_are_refused_by_name(client, options, cause):
    with pytest.raises(laneway.InvalidRequest, match=cause):
        client.chat(QUESTION, **options).result()


@pytest.mark.long
def test_a_long_tool_conversation_leaks_no_call_and_prefills_only_what_is_new(daemons):
    messages, computed, new, calls, known = [], 0, 0, 0, 0
    with daemons.start(kv="q8").connect() as client:
        for turn in range(100):
            if turn % 2 == 0:
                messages.append({"role": "user", "content": f"Add {turn} and 7."})
            choice = "required" if turn < 6 and turn % 2 == 0 else "auto"
            result = client.chat(
                messages,
                tools=[ADD],
                tool_choice=choice,
                parallel_tool_calls=False,
                seed=turn,
                max_tokens=48 if turn % 2 == 0 else 10,
            ).result()
            assert "<tool_call>" not in result.text
            assert '"arguments"' not in result.text
            messages.append(result.message)
            for call in result.tool_calls:
                if result.finish_reason == "eos":
                    check(call)
                    calls += 1
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(turn + 7)})
            usage = result.usage
            computed += usage.prompt_tokens - usage.cached_tokens
            new += usage.prompt_tokens - known
            known = usage.prompt_tokens + usage.generated_tokens
    print(f"{calls} calls; {computed} tokens prefilled for {new} new ones, of {known}")
    assert calls >= 25
    assert computed <= 1.15 * new


NATIVE = """\
{% for t in tools or [] %}[tool]{{ t | tojson }}{% endfor %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls or [] %}\
CALL\
{% endfor %}</s>{% endfor %}[assistant]"""


@pytest.mark.parametrize("form", [HERMES, LLAMA_3], ids=["Hermes", "Llama 3"])
def test_a_templates_own_form_is_used_and_a_call_outlives_the_daemon(daemons, tmp_path, form):
    written = form.head("{{ c.function.name }}") + "{{ c.function.arguments | tojson }}" + form.tail
    tags = [] if form.is_bare else ["<tool_call>", "</tool_call>"]
    model = tiny.write_checkpoint(tmp_path, template=NATIVE.replace("CALL", written), tags=tags)
    daemon = daemons.start(model=model)
    opener = 273 if tags else tiny.FIRST_BYTE + ord("{")
    ask = {
        "tools": [ADD],
        "logit_bias": {opener: 50, 2: 40},
        "seed": 3,
        "parallel_tool_calls": False,
    }
    with daemon.connect() as client:
        result = client.chat(QUESTION, **ask).result()
        (call,) = result.tool_calls
        check(call)
        spelt = form.head("add") + call.function.arguments + form.tail
        assert (result.text, client.detokenize(result.tokens)) == ("", spelt)

        answered = [*QUESTION, result.message, {"role": "tool", "content": "9"}]
        after = client.chat(answered, **ask | {"tool_choice": "none", "max_tokens": 20}).result()
        assert after.usage.cached_tokens >= result.usage.prompt_tokens
        assert not after.tool_calls
        assert not after.text.lstrip().startswith(form.trigger)

        stream = client.chat(QUESTION, **ask, logits=True)
        next(delta for delta in stream if delta.tool_calls)
        daemon.kill()
        daemon.launch()
        assert stream.result().tool_calls == [call]
