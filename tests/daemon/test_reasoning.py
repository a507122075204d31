"""Reasoning through a real daemon. A bias makes the tiny model close its thought in the end."""

import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent

from laneway_daemon.text.reasoning import ReasoningSplitter
from tests.support import tiny
from tests.support.daemons import ANY_PORT, Daemons
from tests.support.dialects import anthropic_client, ollama_client, openai_client, strictly

TEMPLATE = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
TEMPLATE += "{{ '<think>' if enable_thinking else '<think></think>' }}"
HELLO = [{"role": "user", "content": "hello"}]
CLOSE = 274
LETTERS = dict.fromkeys(range(260, 268), 50)
SAMPLING = {"temperature": 1, "seed": 1, "logit_bias": LETTERS | {CLOSE: 48.5}}
ASK = SAMPLING | {"max_tokens": 200}


@pytest.fixture(scope="module")
def daemon(cache_dir, tmp_path_factory):
    folder = tiny.write_checkpoint(
        tmp_path_factory.mktemp("thinker"), template=TEMPLATE, tags=["<think>", "</think>"]
    )
    with Daemons(folder, cache_dir) as daemons:
        yield daemons.start(http=ANY_PORT)


def test_reasoning_streams_apart_from_the_answer(daemon):
    with daemon.connect() as client:
        stream = client.chat(HELLO, think=True, **ASK)
        deltas, result = list(stream), stream.result()
        whole = "".join(client.detokenize([token]) for token in result.tokens)
        assert client.chat(HELLO, think=False, **ASK).result().reasoning == ""
        assert client.generate("<think>", **ASK).result().reasoning == ""
    assert f"{result.reasoning}</think>{result.text}" == whole
    assert [delta.reasoning for delta in deltas if delta.reasoning] == list(result.reasoning)
    assert len(result.reasoning) > 3


def test_a_conversation_keeps_only_the_answer_and_a_stream_outlives_the_daemon(daemon):
    with daemon.connect() as client:
        wanted = client.chat(HELLO, think=True, **ASK).result()
        stream = client.chat(HELLO, think=True, logits=True, **ASK)
        next(stream)
        daemon.kill()
        daemon.launch().wait_ready()
        talk = client.conversation("talk")
        for result in (stream.result(), talk.send("hello", think=True, **ASK).result()):
            assert (result.reasoning, result.text) == (wanted.reasoning, wanted.text)
        assert talk.history()[-1]["content"] == wanted.text


@pytest.fixture(scope="module")
def wanted(daemon):
    with daemon.connect() as client:
        return client.chat(HELLO, think=True, **ASK).result()


@pytest.fixture(scope="module")
def next_prompt_tokens(daemon, wanted):
    """With the reasoning sent back, which this template shows."""
    said = {"role": "assistant", "content": wanted.text, "reasoning": wanted.reasoning}
    with daemon.connect() as client:
        return client.chat([*HELLO, said, *HELLO], max_tokens=0).result().usage.prompt_tokens


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
def test_openai_clients_get_reasoning_content_and_may_send_it_back(daemon, wanted, switch):
    create = openai_client(daemon).chat.completions.create
    message = create(model="m", messages=HELLO, extra_body=switch, **ASK).choices[0].message
    assert (message.reasoning_content, message.content) == (wanted.reasoning, wanted.text)
    chunks = create(model="m", messages=HELLO, extra_body=switch, stream=True, **ASK)
    assert (
        "".join(getattr(c.choices[0].delta, "reasoning_content", "") for c in chunks)
        == wanted.reasoning
    )
    assert create(model="m", messages=[*HELLO, message, *HELLO], max_tokens=1).usage.total_tokens


def test_a_response_has_a_reasoning_item_that_may_be_sent_back(daemon, wanted, next_prompt_tokens):
    api = openai_client(daemon).responses
    ask = {"model": "m", "max_output_tokens": ASK["max_tokens"], "extra_body": SAMPLING}
    with api.stream(input=HELLO, reasoning={"effort": "low"}, **ask) as stream:
        events = list(stream)
    deltas = [e for e in events if e.type == "response.reasoning_text.delta"]
    assert "".join(strictly(ResponseStreamEvent, e).delta for e in deltas) == wanted.reasoning
    response = strictly(Response, api.create(input=HELLO, reasoning={"effort": "low"}, **ask))
    thought, _ = response.output
    assert (thought.content[0].text, response.output_text) == (wanted.reasoning, wanted.text)
    assert response.usage.output_tokens_details.reasoning_tokens == wanted.tokens.index(CLOSE)
    after = api.create(model="m", input=[*HELLO, *response.output, *HELLO], max_output_tokens=1)
    assert after.usage.input_tokens == next_prompt_tokens


def test_a_message_has_a_thinking_block_that_may_be_sent_back(daemon, wanted, next_prompt_tokens):
    api = anthropic_client(daemon).messages
    ask = {"model": "m", "messages": HELLO, "max_tokens": ASK["max_tokens"], "extra_body": SAMPLING}
    whole = strictly(Message, api.create(thinking={"type": "adaptive"}, **ask))
    with api.stream(thinking={"type": "enabled", "budget_tokens": 1024}, **ask) as stream:
        for thought, answer in (whole.content, stream.get_final_message().content):
            assert (thought.thinking, answer.text) == (wanted.reasoning, wanted.text)
    assert [block.type for block in api.create(**ask).content] == ["text"]
    history = [*HELLO, {"role": "assistant", "content": whole.content}, *HELLO]
    assert api.count_tokens(model="m", messages=history).input_tokens == next_prompt_tokens


def test_ollama_clients_get_thinking_and_may_send_it_back(daemon, wanted, next_prompt_tokens):
    api, options = ollama_client(daemon), SAMPLING | {"num_predict": ASK["max_tokens"]}
    message = api.chat("m", HELLO, think=True, options=options).message
    assert (message.thinking, message.content) == (wanted.reasoning, wanted.text)
    lines = api.generate("m", "hello", think="low", options=options, stream=True)
    assert "".join(line.thinking or "" for line in lines) == wanted.reasoning
    after = api.chat("m", [*HELLO, message, *HELLO], think=False, options={"num_predict": 1})
    assert after.prompt_eval_count == next_prompt_tokens


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize("answer", ["Yes </think>", "</thin", "</b>", ""])
def test_a_closing_tag_that_is_repeated_is_dropped(size, answer):
    splitter = ReasoningSplitter(("<think>", "</think>"), "")
    reply = f"<think>Hm.</think>\n</think>\n{answer}"
    parts = [splitter.feed(reply[at : at + size]) for at in range(0, len(reply), size)]
    assert list(map("".join, zip(*parts, splitter.finish(), strict=True))) == ["Hm.", answer]
