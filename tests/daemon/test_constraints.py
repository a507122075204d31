"""Replies that are held to a schema, a regular expression or a grammar."""

import json
import re
import socket

import jsonschema
import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import ENDLESS
from tests.support.schemas import SCHEMAS, TEXT, WHOLE, asking, listed, record

STORY = asking("List some towns.")
TOWNS = listed(
    record(name_of_the_town=TEXT | {"maxLength": 12}, number_of_people=WHOLE | {"maximum": 99999}),
    minItems=8,
    maxItems=8,
)
SEEDED = {"temperature": 0.9, "seed": 4}


@pytest.mark.long
def test_sampled_replies_finish_and_fit_their_schemas(client):
    assert len(SCHEMAS) == 20
    streams = [
        (schema, client.chat(asking(question), json_schema=schema, seed=seed, max_tokens=200))
        for question, schema in SCHEMAS.items()
        for seed in range(10)
    ]
    finished = [
        (schema, stream.result().text)
        for schema, stream in streams
        if stream.result().finish_reason == "eos"
    ]
    print(f"{len(finished)} of {len(streams)} finished")
    assert len(finished) >= 180
    assert len({text for _, text in finished}) > 100
    for schema, text in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}/[a-f]{2}é"}, r"[0-9]{3}/[a-f]{2}é"),
        ({"grammar": 'start: "I like " ("tea" | "ice") "!"'}, "I like (tea|ice)!"),
        (
            {"grammar": '\ufeffroot ::= word "-" word\r\n\r\nword ::= [x-z]{2}\r\n'},
            "[x-z]{2}-[x-z]{2}",
        ),
        ({"regex": re.escape("<|im_end|>!")}, re.escape("<|im_end|>!")),
    ],
    ids=["regex", "Lark", "GBNF as Windows saves it", "a control marker as text"],
)
def test_a_reply_matches_its_grammar(client, constraint, pattern):
    for result in (
        client.chat(STORY, **constraint).result(),
        client.generate("a", **constraint).result(),
    ):
        assert re.fullmatch(pattern, result.text)
        assert result.finish_reason == "eos"


def test_an_empty_schema_is_any_json(client):
    result = client.chat(asking("Give one person's age."), json_schema={}, temperature=0).result()
    assert result.finish_reason == "eos"
    assert json.loads(result.text) is not None


def test_white_space_is_bounded_whatever_the_model_wants(client):
    blanks = dict.fromkeys([*client.tokenize(" "), *client.tokenize("\n")], 100)
    schema = record(a={"const": [1, 2]}) | {"x-guidance": {"whitespace_flexible": True}}
    result = client.chat(STORY, json_schema=schema, logit_bias=blanks, max_tokens=50).result()
    assert result.text == '{"a": [1, 2]}'


def test_forced_text_is_spelt_as_the_tokenizer_would_and_comes_in_one_step(real_daemon, client):
    text = "The quick brown fox jumps over the lazy dog, and then it runs away."

    def later_steps():
        gaps = r"^laneway_token_gap_seconds_count.* (.+)"
        return sum(map(float, re.findall(gaps, real_daemon.http("/metrics")[2], re.MULTILINE)))

    client.generate("a", max_tokens=2).result()
    before = later_steps()
    assert before
    assert client.generate("Say:\n", regex=re.escape(text)).result().tokens == client.tokenize(text)
    assert later_steps() - before <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "whole"}}, "^json_schema: .*whole"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "^json_schema: .*missing"),
        ({"json_schema": listed(TEXT, uniqueItems=True)}, "^json_schema: .*uniqueItems"),
        ({"json_schema": WHOLE | {"minimum": 2, "maximum": 1}}, "^json_schema: .*minimum"),
        ({"regex": "(a"}, "^regex: "),
        ({"grammar": "start: absent"}, "^grammar: .*absent"),
        ({"grammar": "root ::= ("}, "^grammar: .*GBNF"),
        ({"regex": "a", "grammar": 'start: "a"'}, "^grammar: .*not both"),
        ({"regex": "a", "ignore_eos": True}, "^ignore_eos: "),
        ({"json_schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "nests deeper"),
    ],
)
def test_a_bad_constraint_is_refused_and_never_run_unconstrained(client, options, cause):
    with pytest.raises(laneway.InvalidRequest, match=re.compile(cause, re.DOTALL)):
        client.chat(STORY, **options).result()


def test_a_remote_reference_is_refused_and_not_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        with pytest.raises(laneway.InvalidRequest, match=r"^json_schema: "):
            client.chat(STORY, json_schema=schema).result()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_grammar_that_fails_in_the_worker_ends_its_request_alone(client):
    wanted = client.generate("Once", max_tokens=30, **SEEDED).result().text
    neighbour = client.generate("Once", max_tokens=30, **SEEDED)
    with pytest.raises(laneway.InvalidRequest, match="grammar could not go on"):
        client.generate("a", grammar="start: <|no_such_token|>").result()
    assert neighbour.result().text == wanted
    assert client.status().workers[0].restarts == 0


def test_a_large_grammar_compiles_while_others_are_admitted_and_served(client):
    large = record(**{f"f{i}": WHOLE | {"minimum": i, "maximum": 10**9 + i} for i in range(900)})
    with client.generate("Once", **ENDLESS) as running:
        next(running)
        slow = client.chat(STORY, json_schema=large, max_tokens=4)
        before = client.status().totals.generated_tokens
        assert len(client.generate("Twice", max_tokens=2, ignore_eos=True).result().tokens) == 2
        assert slow.result().text.startswith('{"f0')
        assert client.status().totals.generated_tokens - before > 20


@pytest.mark.long
def test_a_constrained_reply_is_the_same_through_batching_preemption_and_kills(client, daemons):
    ask = {"json_schema": TOWNS, "max_tokens": 400, **SEEDED}
    wanted = client.chat(STORY, **ask).result()
    assert wanted.finish_reason == "eos"
    crowd = [client.chat(STORY, **ask, buffer_tokens=n) for n in (1, 5)]
    client.generate("Once", max_tokens=20).result()
    assert [stream.result().tokens for stream in crowd] == [wanted.tokens] * 2

    daemon = daemons.start(lanes=1, speculate="off")
    with daemon.connect() as own:
        stream = own.chat(STORY, **ask, priority="background", logits=True)
        for disturb in (
            lambda: own.generate("a", max_tokens=2, priority="interactive").result(),
            daemon.signal_worker,
            lambda: (daemon.kill(), daemon.launch()),
        ):
            for _ in range(23):
                next(stream)
            disturb()
        assert stream.result().tokens == wanted.tokens


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["opened by the template", "by the model"])
def test_a_schema_binds_the_answer_and_not_the_reasoning(daemons, tmp_path, opening):
    template = tiny.TEMPLATE + opening + "{# <think></think> #}"
    daemon = daemons.start(
        model=tiny.write_checkpoint(tmp_path, template=template, tags=["<think>", "</think>"])
    )
    think, close = 273, 274
    bias = dict.fromkeys(range(260, 268), 50) | {close: 48.5, think: 60 * (not opening)}
    with daemon.connect() as client:
        result = client.chat(
            STORY,
            json_schema={"enum": [12, 34]},
            logit_bias=bias,
            presence_penalty=15 * (not opening),
            temperature=1,
            seed=1,
            max_tokens=300,
        ).result()
    assert re.fullmatch("[a-o]+", result.reasoning)
    assert result.text in ("12", "34")


def test_an_end_token_that_the_model_cannot_draw_refuses_a_grammar(daemons, tmp_path):
    size = len(tiny.sentencepiece_tokenizer()["model"]["vocab"])
    model = tiny.write_checkpoint(tmp_path, tags=["<end>"], vocab_size=size, eos_token_id=size)
    tiny.write_json(model / "tokenizer_config.json", {"bos_token": "<s>"})
    with daemons.start(model=model).connect() as client:
        with pytest.raises(laneway.Unsupported, match="no end-of-turn token"):
            client.generate("hello", regex="a+", max_tokens=4).result()
        assert client.status().workers[0].restarts == 0
