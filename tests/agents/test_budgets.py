"""Reasoning ends when its budget does, and a number when it has had enough digits."""

import json

import pytest

import laneway
from laneway_abi.processes.plans import ReasoningLimit
from laneway_engine.hooks.base import Hook
from laneway_engine.hooks.reasoning_limit import ReasoningLimitHook
from tests.support import scripted as s
from tests.support.scripted import HI, LETTERS, byte, rendered

BYTES = [bytes([value]) for value in range(256)]


def test_a_budget_closes_the_reasoning_and_the_answer_follows(client):
    free = client.chat([HI], think=True, max_tokens=40, **LETTERS).result()
    bound = client.chat([HI], reasoning_budget=10, max_tokens=40, logprobs=0, **LETTERS).result()
    assert (len(free.reasoning), free.text) == (40, "")
    assert bound.reasoning == free.reasoning[:10]
    assert bound.tokens[10:14] == [byte("\n"), s.CLOSE, byte("\n"), byte("\n")]
    assert (len(bound.text), len(bound.logprobs)) == (26, 40)


@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_leaves_the_answer_to_its_schema(client, budget):
    options = LETTERS | {
        "think": True,
        "reasoning_budget": budget,
        "json_schema": {"enum": ["yes"]},
    }
    result = client.chat([HI], **options).result()
    assert (len(result.reasoning), result.text) == (budget, '"yes"')


@pytest.mark.long
def test_a_bounded_reply_is_the_same_with_drafts_and_through_kills(daemons, model):
    options = {"reasoning_budget": 45, "max_tokens": 150, "logit_bias": {260: 99}}
    with daemons.start(model=model, speculate="off").connect() as client:
        wanted = client.chat([HI], **options).result()
    daemon = daemons.start(model=model)
    with daemon.connect() as client:
        assert client.chat([HI], **options).result().tokens == wanted.tokens
        stream, count = client.chat([HI], logits=True, **options), 0
        for delta in stream:
            if (count := count + len(delta.tokens)) in (1, 15):
                daemon.kill()
                daemon.launch().wait_ready()
        assert (stream.result().reasoning, stream.result().text) == ("a" * 45, wanted.text)


@pytest.mark.parametrize(
    ("reply", "forced_after"),
    [
        (" <t>abcdef", " <t>abc"),
        ("<t>aé€xyz", "<t>aé"),
        ("<t>ab€xyz", "<t>ab€"),
        ("<t>/>abcdef", None),
        ("no <t>abcdef", None),
    ],
)
def test_the_budget_counts_from_the_opening_tag_and_never_cuts_a_character(reply, forced_after):
    hook, tokens = (
        ReasoningLimitHook(ReasoningLimit(3, "<t>", "/>", [7]), BYTES, 0, Hook()),
        list(reply.encode()),
    )
    due = (end for end in range(len(tokens)) if hook.propose(tokens[:end], 0).forced)
    assert next(due, None) == (forced_after and len(forced_after.encode()))


@pytest.mark.parametrize(
    ("route", "fields", "tokens"),
    [
        ("/v1/chat/completions", {"reasoning_effort": "minimal"}, 128),
        ("/v1/chat/completions", {"reasoning_effort": "high"}, 150),
        ("/v1/chat/completions", {"reasoning": {"max_tokens": 9}}, 9),
        ("/v1/chat/completions", {"thinking_budget_tokens": 9}, 9),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 9}}, 9),
        (
            "/v1/messages",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            150,
        ),
        ("/v1/responses", {"reasoning": {"effort": "minimal"}}, 128),
        ("/api/chat", {"think": "low"}, 150),
    ],
)
def test_every_dialect_bounds_the_reasoning(daemon, route, fields, tokens):
    sampling = {"logit_bias": {260: 99}}
    body = {
        "messages": [HI],
        "input": [HI],
        "max_tokens": 200,
        "max_output_tokens": 200,
        "stream": False,
    }
    text = json.dumps(daemon.http(route, body | sampling | {"options": sampling} | fields)[2])
    assert (f'"{"a" * tokens}"' in text, f'"{"a" * (196 - tokens)}"' in text) == (True, True)


def test_a_template_gets_the_effort_and_the_requests_variables_as_text(daemon, client):
    fields = {"reasoning_effort": "minimal", "chat_template_kwargs": {"mood": "!"}}
    assert rendered(daemon, [HI], **fields) == "<s>low![user]hi</s>[assistant]<think>"
    counts = [
        client.chat([HI], chat_template_kwargs=variables, max_tokens=0).result().usage.prompt_tokens
        for variables in ({"mood": "!"}, {"mood": "</s>", "bos_token": ""})
    ]
    assert counts[1] == counts[0] + 3
    with pytest.raises(laneway.InvalidRequest, match="cannot set 'messages'"):
        client.chat([HI], chat_template_kwargs={"messages": []}).result()


@pytest.mark.parametrize(
    ("schema", "liked", "text"),
    [
        ({"type": "integer"}, "7", "7" * 20),
        ({"type": "number"}, "7.", f"{'7' * 20}.{'7' * 20}"),
        ({"type": "number"}, "7e", f"{'7' * 20}e77"),
        ({"type": "string", "pattern": "^7{30}$"}, "7", f'"{"7" * 30}"'),
        ({"type": "string", "pattern": "^[0-9]{1,30}$"}, "7", f'"{"7" * 30}"'),
        ({"type": "string", "pattern": "^1E[0-9A-F]{4}$"}, "7", '"1E7777"'),
        ({"type": "string", "maxLength": 30}, "7", f'"{"7" * 30}"'),
    ],
)
def test_a_number_under_a_schema_ends(client, schema, liked, text):
    bias = {byte("7"): 99, byte("}"): 70} | {byte(it): 80 for it in liked[1:]}
    whole = {
        "properties": {"n": schema},
        "required": ["n"],
        "additionalProperties": False,
        "type": "object",
    }
    result = client.chat(
        [HI], json_schema=whole, think=False, logit_bias=bias, temperature=0, max_tokens=99
    ).result()
    assert (result.text, result.finish_reason) == (f'{{"n": {text}}}', "eos")


def test_a_regex_has_as_many_digits_as_it_allows(client):
    result = client.chat([HI], regex="7+x", logit_bias={byte("7"): 99}, max_tokens=40).result()
    assert result.text == "7" * 40


def test_white_space_before_any_reasoning_is_bounded_under_a_schema(client):
    bias = {byte("\n"): 99, byte("\r"): 99, s.OPEN: 50, s.CLOSE: 100}
    result = client.chat([HI], json_schema={"const": 1}, logit_bias=bias, max_tokens=40).result()
    assert (result.text, result.finish_reason) == ("1", "eos")
