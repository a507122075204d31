"""OpenAI's Responses, through the official package and its own types."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.daemons import REAL_MODEL
from tests.support.dialects import (
    ADD,
    NEVER_ENDING,
    QUESTION,
    TOOLS,
    TWO_CALLS_AND_A_BIT,
    answered,
    openai_client,
    prompt_tokens,
    strictly,
)

FUNCTION = {"type": "function", **ADD}
CALLING = {"model": "x", "input": QUESTION, "temperature": 0, "tool_choice": "required"}


@pytest.fixture(scope="module")
def api(real_daemon):
    with openai_client(real_daemon) as api:
        yield api.responses


def streamed(api, **fields):
    """The events, whose numbers must count up, and their types without repeats."""
    events = [strictly(ResponseStreamEvent, event) for event in api.create(**fields, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events, [kind for kind, _ in groupby(e.type.removeprefix("response.") for e in events)]


def test_a_response_is_the_sockets_reply_whole_or_streamed(api, client):
    system = {"role": "system", "content": "Be brief.\n\nBe kind."}
    wanted = client.chat([system, *QUESTION], temperature=0).result()
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}
    ask = {"model": "x", "instructions": "Be brief.", "input": [developer, *QUESTION]}
    whole = strictly(Response, api.create(**ask, temperature=0))
    events, kinds = streamed(api, **ask, temperature=0)
    assert kinds == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]
    assert "".join(getattr(event, "delta", "") for event in events) == wanted.text
    for response in (whole, events[-1].response):
        assert (response.output_text, response.status) == (wanted.text, "completed")
        assert (response.model, response.instructions) == (REAL_MODEL, "Be brief.")
        assert response.usage.input_tokens == wanted.usage.prompt_tokens
        assert response.usage.output_tokens == len(wanted.tokens)
    cached = events[-1].response.usage.input_tokens_details.cached_tokens
    assert cached == wanted.usage.prompt_tokens - 1  # the first request has just computed them


def test_calls_stream_as_items_and_a_cut_one_is_incomplete(api):
    events, kinds = streamed(
        api,
        **CALLING,
        tools=[FUNCTION],
        max_output_tokens=TWO_CALLS_AND_A_BIT,
        extra_body={"logit_bias": NEVER_ENDING},
    )
    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert kinds[2:] == [*["output_item.added", *arguments, "output_item.done"] * 3, "incomplete"]
    response = events[-1].response
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [call.status for call in response.output] == ["completed", "completed", "incomplete"]
    assert len({call.call_id for call in response.output}) == 3
    for index, call in enumerate(response.output):
        own = [e for e in events if e.type.endswith(".delta") and e.item_id == call.id]
        assert "".join(event.delta for event in own) == call.arguments
        assert {event.output_index for event in own} == {index}


def test_calls_that_are_sent_back_are_one_turn(api, client):
    call = {"type": "function_call", "name": "add", "arguments": '{"a":2,"b":7}'}
    result = {"type": "function_call_output", "output": [{"type": "input_text", "text": "9"}]}
    items = [item | {"call_id": call_id} for item in (call, result) for call_id in "pq"]
    after = api.create(model="x", input=[*QUESTION, *items], tools=[FUNCTION], max_output_tokens=1)
    assert after.usage.input_tokens == prompt_tokens(client, answered("p", "q"), tools=TOOLS)


def test_an_agents_request_passes_and_a_call_keeps_its_namespace(api):
    namespace = {"type": "namespace", "name": "sums", "description": "Sums.", "tools": [FUNCTION]}
    response = api.create(
        **CALLING,
        tools=[namespace],
        parallel_tool_calls=False,
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="thread",
        previous_response_id=None,
        extra_body={"client_metadata": {"turn_id": "1"}},
    )
    (call,) = strictly(Response, response).output
    assert (call.namespace, call.name, response.status) == ("sums", "add", "completed")
    assert json.loads(call.arguments).keys() == {"a", "b"}


def test_a_reply_parses_as_the_class_that_was_asked_for(api):
    class Verdict(pydantic.BaseModel):
        right: bool

    parsed = api.parse(model="x", input="Is the sea wet?", text_format=Verdict).output_parsed
    assert isinstance(parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "previous_response_not_found"),
        ({"conversation": "conv_1"}, "conversation", "unsupported"),
        ({"background": True}, "background", "unsupported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "unsupported"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "unsupported"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].id", "invalid_request"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "unsupported",
        ),
        ({"input": []}, "input", "invalid_request"),
        ({"max_output_tokens": -1}, "max_output_tokens", "invalid_request"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "invalid_request"),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION]}},
            "tool_choice",
            "invalid_request",
        ),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/none"}}}},
            "text.format",
            "invalid_request",
        ),
        ({"input": "7" * 9000}, None, "context_length_exceeded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_before_any_event(api, fields, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        api.create(**{"model": "x", "input": "Hello", "stream": True} | fields)
    assert (caught.value.param, caught.value.code) == (param, code)
