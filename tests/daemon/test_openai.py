"""OpenAI's routes, through the official package. Responses must pass its own types strictly."""

import json
import re

import jsonschema
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.shared import ErrorObject

from tests.support.daemons import REAL_MODEL
from tests.support.dialects import (
    NEVER_ENDING,
    QUESTION,
    SUMMANDS,
    TOOLS,
    TWO_CALLS_AND_A_BIT,
    answered,
    openai_client,
    strictly,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /completions

MESSAGES = [{"role": "user", "content": "Tell me about the sea."}]
SAMPLED = {"seed": 3, "max_tokens": 10, "temperature": 1.0}


@pytest.fixture
def api(real_daemon):
    with openai_client(real_daemon) as api:
        yield api


def test_a_chat_is_the_sockets_reply_under_any_models_name(api, client):
    wanted = client.chat(
        MESSAGES, top_k=20, frequency_penalty=0.5, logit_bias={30: -5}, **SAMPLED
    ).result()
    reply = api.chat.completions.create(
        model="gpt-4o",
        messages=MESSAGES,
        frequency_penalty=0.5,
        logit_bias={"30": -5},
        extra_body={"top_k": 20},
        **SAMPLED,
    )
    (choice,) = strictly(ChatCompletion, reply).choices
    assert (choice.message.content, choice.finish_reason, reply.model) == (
        wanted.text,
        "length",
        REAL_MODEL,
    )
    prompt, usage = wanted.usage.prompt_tokens, reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt,
        10,
        prompt + 10,
    )

    history = [
        *MESSAGES,
        choice.message.model_dump(),
        {"role": "user", "content": [{"type": "text", "text": "More."}]},
    ]
    more = api.chat.completions.create(
        model="x", messages=history, max_completion_tokens=1, temperature=0
    )
    assert (
        more.usage.prompt_tokens_details.cached_tokens >= prompt,
        more.usage.completion_tokens,
    ) == (True, 1)


@pytest.mark.parametrize("include_usage", [False, True])
def test_n_streamed_choices_equal_the_whole_ones(api, client, include_usage):
    request = {"model": "x", "messages": MESSAGES, "n": 3, **SAMPLED}
    whole = api.chat.completions.create(**request)
    stream = api.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": include_usage}
    )
    chunks = [strictly(ChatCompletionChunk, chunk) for chunk in stream]
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.prompt_tokens) == ([], whole.usage.prompt_tokens)
        assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert all(chunk.usage is None and len(chunk.choices) == 1 for chunk in chunks)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        assert own[0].delta.role == "assistant"
        assert (
            choice.message.content
            == client.chat(MESSAGES, branch=choice.index, **SAMPLED).result().text
        )
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_chat_log_probabilities_spell_the_reply(api):
    request = {"model": "x", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **SAMPLED}
    (choice,) = strictly(ChatCompletion, api.chat.completions.create(**request)).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(
        entry.logprob <= entry.top_logprobs[0].logprob and len(entry.top_logprobs) == 2
        for entry in entries
    )
    parts = [
        chunk.choices[0].logprobs for chunk in api.chat.completions.create(**request, stream=True)
    ]
    assert [entry for part in parts if part for entry in part.content] == entries


def test_completions_take_text_token_ids_and_lists_of_either(api, client):
    texts = ["One, two,", "The sea is"]
    ids = list(map(client.tokenize, texts))
    wanted = [client.generate(text, **SAMPLED).result().text for text in texts]
    for prompt, replies in (
        (texts[0], wanted[:1]),
        (ids[1], wanted[1:]),
        (texts, wanted),
        (ids, wanted),
    ):
        completion = strictly(
            Completion, api.completions.create(model="x", prompt=prompt, **SAMPLED)
        )
        assert [(choice.index, choice.text) for choice in completion.choices] == list(
            enumerate(replies)
        )
    assert completion.usage.prompt_tokens == sum(map(len, ids))
    twice = api.completions.create(model="x", prompt=texts, n=2, **SAMPLED)
    assert [choice.text for choice in twice.choices[::2]] == wanted


def test_a_stop_string_a_signed_seed_and_the_default_length(api):
    (choice,) = api.completions.create(
        model="x", prompt="1, 2, 3,", temperature=0, stop=" 6"
    ).choices
    assert (choice.text, choice.finish_reason) == (" 4, 5,", "stop")
    a, b = (
        api.completions.create(model="x", prompt="A", seed=-1, extra_body={"ignore_eos": True})
        for _ in "ab"
    )
    assert (a.choices, a.usage.completion_tokens) == (b.choices, 16)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_even_when_it_is_cached(api, client, max_tokens):
    prompt = "The naïve 🙂 capital of France is"
    request = {
        "model": "x",
        "prompt": prompt,
        "echo": True,
        "logprobs": 1,
        "temperature": 0,
        "max_tokens": max_tokens,
    }
    parts = [chunk.choices[0] for chunk in api.completions.create(**request, stream=True)]
    (choice,) = api.completions.create(**request).choices
    scores, logprobs = client.score(prompt), choice.logprobs
    assert (
        choice.text
        == prompt + client.generate(prompt, temperature=0, max_tokens=max_tokens).result().text
    )
    assert logprobs.token_logprobs[: len(scores) + 1] == [None, *scores]
    assert len(logprobs.tokens) == len(scores) + 1 + max_tokens
    for token, offset, top in zip(
        logprobs.tokens, logprobs.text_offset, logprobs.top_logprobs, strict=True
    ):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)
        assert token in top if offset else top is None
    assert "".join(part.text for part in parts) == choice.text
    assert [
        offset for part in parts for offset in part.logprobs.text_offset
    ] == logprobs.text_offset


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "add"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}},
    ],
    ids=["required", "named", "allowed"],
)
def test_a_call_is_made_and_its_result_goes_back(api, client, choice):
    other = {"type": "function", "function": {"name": "wait"}}
    reply = api.chat.completions.create(
        model="x",
        messages=QUESTION,
        tools=TOOLS if choice == "required" else [other, *TOOLS],
        tool_choice=choice,
        parallel_tool_calls=False,
        temperature=0,
    )
    (made,) = strictly(ChatCompletion, reply).choices
    (call,) = made.message.tool_calls
    assert (made.finish_reason, made.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2, "b": 7})

    plain = answered(call.id)
    history = [*QUESTION, made.message.model_dump(), plain[-1]]
    ask = {"tools": TOOLS, "tool_choice": "none", **SAMPLED}
    after = api.chat.completions.create(model="x", messages=history, **ask)
    wanted = client.chat(plain, **ask).result()
    assert after.usage.prompt_tokens == wanted.usage.prompt_tokens
    assert after.choices[0].message.content == wanted.text


def test_streamed_calls_have_indexes_and_distinct_ids_and_length_wins(api):
    ask = {"model": "x", "messages": QUESTION, "tools": TOOLS, "tool_choice": "required"}
    ask |= {"logit_bias": NEVER_ENDING, "max_tokens": TWO_CALLS_AND_A_BIT, "temperature": 0}
    chunks = api.chat.completions.create(**ask, stream=True)
    parts = [strictly(ChatCompletionChunk, chunk).choices[0] for chunk in chunks]
    pieces = [piece for part in parts for piece in part.delta.tool_calls or ()]
    firsts = [piece for piece in pieces if piece.id or piece.function.name]
    assert [(first.index, first.function.name) for first in firsts] == list(enumerate(["add"] * 3))
    assert len({first.id for first in firsts}) == 3
    assert (parts[-1].finish_reason, any(part.delta.content for part in parts)) == ("length", False)

    (whole,) = api.chat.completions.create(**ask).choices
    assert whole.finish_reason == "length"
    assert [call.function.arguments for call in whole.message.tool_calls] == [
        "".join(piece.function.arguments for piece in pieces if piece.index == index)
        for index in range(3)
    ]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}


def test_a_reply_is_held_to_its_format(api):
    def reply(**fields):
        ask = {"model": "x", "messages": QUESTION, "seed": 1, "max_tokens": 30, **fields}
        return api.chat.completions.create(**ask).choices[0].message.content

    jsonschema.validate(json.loads(reply(response_format=held_to(SUMMANDS))), SUMMANDS)
    assert reply(response_format={"type": "json_object"}, max_tokens=3).startswith("{")
    assert re.fullmatch("[x-z]{3}", reply(extra_body={"regex": "[x-z]{3}"}))
    completion = api.completions.create(
        model="x", prompt="a", extra_body={"grammar": 'root ::= "q"'}
    )
    assert completion.choices[0].text == "q"


def test_models(api):
    assert [strictly(Model, model).id for model in api.models.list()] == [REAL_MODEL]
    assert api.models.retrieve(REAL_MODEL).id == REAL_MODEL


def test_neutral_values_and_metadata_pass(api):
    neutral = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "stop": None,
    }
    assert api.chat.completions.create(
        model="x",
        messages=MESSAGES,
        max_tokens=1,
        user="u",
        metadata={"a": "b"},
        store=False,
        **neutral,
    ).choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"functions": [{"name": "f"}]}, "functions", "unsupported"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type", "unsupported"),
        ({"tool_choice": "required"}, "tool_choice", "invalid_request"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "invalid_request"),
        ({"response_format": held_to({"$ref": "#/none"})}, "response_format", "invalid_request"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex", "invalid_request"),
        ({"mirostat": 2}, "mirostat", "unsupported"),
        ({"temperature": float("nan")}, "temperature", "invalid_request"),
        ({"top_k": 2.5}, "top_k", "invalid_request"),
        ({"seed": 10**30}, "seed", "invalid_request"),
        ({"n": 0}, "n", "invalid_request"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "invalid_request"),
        ({"top_logprobs": 2}, "top_logprobs", "invalid_request"),
        ({"messages": []}, "messages", "invalid_request"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
            "unsupported",
        ),
        ({"messages": [{"role": "user", "content": "7" * 9000}]}, None, "context_length_exceeded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_openais_shape_and_comes_before_any_event(
    real_daemon, fields, param, code, stream
):
    status, _, body = real_daemon.http(
        "/v1/chat/completions", {"messages": MESSAGES, "stream": stream} | fields
    )
    error = ErrorObject.model_validate(body["error"], strict=True)
    assert (status, error.type, error.param, error.code) == (
        400,
        "invalid_request_error",
        param,
        code,
    )


def test_a_stream_is_server_sent_events_that_end_with_done(real_daemon):
    _, headers, body = real_daemon.http(
        "/v1/completions", {"prompt": "1, 2,", "temperature": 0, "max_tokens": 2, "stream": True}
    )
    *events, done, rest = body.split("\n\n")
    assert (headers["Content-Type"], done, rest) == ("text/event-stream", "data: [DONE]", "")
    assert [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events] == [
        " ",
        "3",
    ]
