"""Anthropic's routes, through the official package and its own types."""

import json
from itertools import groupby

import anthropic
import jsonschema
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from tests.support.daemons import REAL_MODEL
from tests.support.dialects import (
    BILLING,
    NEVER_ENDING,
    QUESTION,
    SUMMANDS,
    TOOLS,
    TWO_CALLS_AND_A_BIT,
    answered,
    anthropic_client,
    prompt_tokens,
    strictly,
)

ADD = {"name": "add", "description": "Adds.", "input_schema": SUMMANDS}
GREEDY = {"temperature": 0}
ASK = {"model": "claude", "messages": QUESTION, "max_tokens": 60, "extra_body": GREEDY}
BLOCK = ["content_block_start", "content_block_delta", "content_block_stop"]


@pytest.fixture(scope="module")
def api(real_daemon):
    with anthropic_client(real_daemon) as api:
        yield api


def texts(*parts):
    return [
        {"type": "text", "text": part, "cache_control": {"type": "ephemeral"}} for part in parts
    ]


def streamed(api, **fields):
    """The events, and their types without repeats."""
    stream = api.messages.create(**fields, stream=True)
    events = [strictly(RawMessageStreamEvent, event) for event in stream]
    return events, [kind for kind, _ in groupby(event.type for event in events)]


def test_a_message_is_the_sockets_reply_whole_or_streamed(api, client):
    system = {"role": "system", "content": "Be brief.\nBe kind."}
    wanted = client.chat([system, *QUESTION], **GREEDY).result()
    ask = ASK | {"system": texts("Be brief.", "Be kind.")}
    assert streamed(api, **ask)[1] == ["message_start", *BLOCK, "message_delta", "message_stop"]
    with api.messages.stream(**ask) as stream:
        gathered = stream.get_final_message()
    for message in (strictly(Message, api.messages.create(**ask)), gathered):
        assert [block.text for block in message.content] == [wanted.text]
        assert (message.stop_reason, message.model) == ("end_turn", REAL_MODEL)
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == wanted.usage.prompt_tokens
        assert (usage.output_tokens, usage.cache_read_input_tokens > 0) == (
            len(wanted.tokens),
            True,
        )


def test_a_stop_sequence_is_named(api):
    message = api.messages.create(**ASK, stop_sequences=["never", " is"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " is")
    assert " is" not in message.content[0].text


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "add"}]
)
def test_a_tool_is_used_and_its_result_goes_back(api, client, choice):
    message = strictly(Message, api.messages.create(**ASK, tools=[ADD], tool_choice=choice))
    (use,) = message.content
    assert (message.stop_reason, use.name, use.input) == ("tool_use", "add", {"a": 2, "b": 7})

    result = {"type": "tool_result", "tool_use_id": use.id, "content": texts("9")}
    history = [
        *QUESTION,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result, *texts("Thanks.")]},
    ]
    plain = [*answered(use.id), {"role": "user", "content": "Thanks."}]
    counted = api.messages.count_tokens(model="claude", messages=history, tools=[ADD])
    assert counted.input_tokens == prompt_tokens(client, plain, tools=TOOLS)


def test_uses_stream_as_blocks_and_max_tokens_wins(api):
    ask = ASK | {"tools": [ADD], "tool_choice": {"type": "any"}, "max_tokens": TWO_CALLS_AND_A_BIT}
    ask["extra_body"] = GREEDY | {"logit_bias": NEVER_ENDING}
    events, kinds = streamed(api, **ask)
    assert (kinds[1:-2], events[-2].delta.stop_reason) == (BLOCK * 3, "max_tokens")
    starts = [event for event in events if event.type == "content_block_start"]
    assert [(start.index, start.content_block.input) for start in starts] == list(
        enumerate([{}] * 3)
    )
    assert len({start.content_block.id for start in starts}) == 3
    pieces = [e.delta.partial_json for e in events if e.type == BLOCK[1] and e.index == 1]

    whole = strictly(Message, api.messages.create(**ask))
    assert [use.input for use in whole.content[1:]] == [json.loads("".join(pieces)), {}]
    assert whole.stop_reason == "max_tokens"


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it(api):
    def count(tools, *found):
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(found)}
        messages = [{"role": "user", "content": [result]}]
        return api.messages.count_tokens(model="m", messages=messages, tools=tools).input_tokens

    deferred, reference = (
        ADD | {"defer_loading": True},
        {"type": "tool_reference", "tool_name": "add"},
    )
    assert count([deferred]) == count([])
    assert count([deferred], reference) == count([ADD], reference) > count([], reference)


def test_an_agents_request_passes_and_its_billing_line_spoils_no_cache(api):
    def usage(turn):
        return api.beta.messages.create(
            model="claude",
            system=texts(BILLING.format(turn), "You are an agent that keeps to the point."),
            messages=[*QUESTION, {"role": "system", "content": texts("It is Monday.")}],
            max_tokens=1,
            metadata={"user_id": "u"},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        ).usage

    assert (usage("0a").input_tokens > 20, usage("f7").input_tokens) == (True, 1)


def test_a_reply_is_held_to_its_format(api):
    config = {"format": {"type": "json_schema", "schema": SUMMANDS}}
    (block,) = api.messages.create(**ASK, output_config=config).content
    jsonschema.validate(json.loads(block.text), SUMMANDS)


def test_a_prompt_over_the_context_is_counted_and_models_are_listed(api):
    long = [{"role": "user", "content": "7" * 9000}]
    assert api.messages.count_tokens(model="m", messages=long).input_tokens > 9000
    assert [strictly(ModelInfo, model).id for model in api.models.list()] == [REAL_MODEL]
    assert api.models.retrieve("claude").id == REAL_MODEL


@pytest.mark.parametrize(
    ("fields", "opening"),
    [
        ({"container": "c"}, "the option 'container' is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management: "),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "s"}],
                "tool_choice": {"type": "tool", "name": "s"},
            },
            "tool_choice: it forces 'web_search_20250305'",
        ),
        ({"tools": [ADD], "tool_choice": {"type": "tool"}}, "tool_choice: "),
        ({"stop_sequences": ["x" * 257]}, "stop_sequences[0]: "),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].type: 'image' is not supported",
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"$ref": "#/none"}}}},
            "output_config.format: ",
        ),
        ({"system": "7" * 9000}, "prompt is too long: the prompt has 90"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_before_any_event(api, fields, opening):
    with pytest.raises(anthropic.BadRequestError) as caught:
        api.messages.create(**ASK | {"extra_body": fields}, stream=True)
    error = ErrorResponse.model_validate(caught.value.body, strict=True).error
    assert (error.type, error.message[: len(opening)]) == ("invalid_request_error", opening)
