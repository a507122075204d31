"""Ollama's routes, through the official package and its own types."""

import json

import jsonschema
import ollama
import pytest

from laneway_abi.versions import RELEASE
from tests.support.daemons import REAL_MODEL
from tests.support.dialects import (
    NEVER_ENDING,
    QUESTION,
    SUMMANDS,
    TOOLS,
    TWO_CALLS_AND_A_BIT,
    ollama_client,
    prompt_tokens,
)

SAMPLED = {"seed": 3, "temperature": 1.0, "top_k": 20}
# There is no tool_choice. Beside a format, a reply that opens with "<" can only be a call.
OPENER = {44: 100}
CLOSER = {109: 100}  # "}", or the digits of a number may go on for ever


@pytest.fixture(scope="module")
def api(real_daemon):
    return ollama_client(real_daemon)


def test_a_chat_is_the_sockets_reply_whole_or_streamed(api, client):
    wanted = client.chat(QUESTION, max_tokens=5, repetition_penalty=1.5, **SAMPLED).result()
    passing = {"num_ctx": 2048, "num_thread": 8, "mirostat": 0, "mirostat_tau": 5, "tfs_z": 1.0}
    options = SAMPLED | passing | {"num_predict": 5, "repeat_penalty": 1.5}
    whole = api.chat("llama3:8b", QUESTION, options=options, keep_alive="5m", logprobs=True)
    *lines, last = api.chat("llama3:8b", QUESTION, options=options, stream=True)
    assert whole.message.content == "".join(line.message.content for line in lines) == wanted.text
    assert "".join(entry.token for entry in whole.logprobs) == wanted.text
    assert not any(line.done for line in lines)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.model) == (True, "length", REAL_MODEL)
        assert (end.prompt_eval_count, end.eval_count) == (wanted.usage.prompt_tokens, 5)
        assert end.total_duration > end.eval_duration > 0


def test_a_reply_is_lines_of_json_unless_asked_otherwise(real_daemon):
    body = {"prompt": "1, 2,", "raw": True, "options": {"temperature": 0, "stop": [" 5"]}}
    _, headers, text = real_daemon.http("/api/generate", body)
    lines = [ollama.GenerateResponse.model_validate_json(x, strict=True) for x in text.splitlines()]
    assert headers["Content-Type"] == "application/x-ndjson"
    assert ("".join(line.response for line in lines), lines[-1].done_reason) == (" 3, 4,", "stop")


def test_generate_applies_the_template_and_a_format(api, client):
    system = {"role": "system", "content": "Be brief."}
    wanted = client.chat([system, *QUESTION], json_schema=SUMMANDS, **SAMPLED).result()
    reply = api.generate(
        "x", QUESTION[0]["content"], system="Be brief.", format=SUMMANDS, options=SAMPLED
    )
    jsonschema.validate(json.loads(reply.response), SUMMANDS)
    assert (reply.response, reply.prompt_eval_count) == (wanted.text, wanted.usage.prompt_tokens)
    assert api.generate("x", "Hi", format="json", options={"num_predict": 2}).response[0] == "{"


def test_calls_come_whole_and_a_cut_one_is_left_out(api, client):
    options = {"logit_bias": OPENER | NEVER_ENDING, "temperature": 0}
    options["num_predict"] = TWO_CALLS_AND_A_BIT
    ask = {"tools": TOOLS, "format": "json", "options": options}
    whole, lines = api.chat("x", QUESTION, **ask), list(api.chat("x", QUESTION, **ask, stream=True))
    calls = whole.message.tool_calls
    assert [call for line in lines for call in line.message.tool_calls or ()] == calls
    assert [(c.function.name, c.function.arguments.keys()) for c in calls] == [
        ("add", {"a", "b"})
    ] * 2
    assert (whole.done_reason, whole.message.content) == ("length", "")

    results = [{"role": "tool", "tool_name": "add", "content": "9"}] * 2
    after = api.chat("x", [*QUESTION, whole.message, *results], options={"num_predict": 1})
    functions = [{"name": "add", "arguments": json.dumps(c.function.arguments)} for c in calls]
    said = {"role": "assistant", "tool_calls": [{"function": function} for function in functions]}
    plain = [*QUESTION, said, *[{"role": "tool", "content": "9"}] * 2]
    assert after.prompt_eval_count == prompt_tokens(client, plain)


def test_a_python_function_with_a_union_is_a_tool(api):
    def halve(number: int | float):
        """Halves a number."""

    options = {"logit_bias": OPENER | CLOSER, "temperature": 0, "num_predict": 40}
    reply = api.chat("x", QUESTION, tools=[halve], format="json", options=options)
    assert isinstance(reply.message.tool_calls[0].function.arguments["number"], int | float)


def test_the_model_is_listed_shown_and_running(api, real_daemon):
    (listed,), (running,), shown = api.list().models, api.ps().models, api.show("any")
    assert (listed.model, running.model, running.context_length) == (REAL_MODEL, REAL_MODEL, 8192)
    assert (listed.details.quantization_level, running.size > 0) == ("Q8", True)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert running.expires_at > listed.modified_at
    assert "tools" in shown.capabilities
    assert real_daemon.http("/api/show", {"name": REAL_MODEL})[2]["parameters"] == "num_ctx 8192"
    assert real_daemon.http("/api/version")[2]["laneway"] == RELEASE


@pytest.mark.parametrize(
    ("route", "fields", "opening"),
    [
        ("chat", {"options": {"mirostat": 2}}, "the option 'options.mirostat' is not supported"),
        ("chat", {"options": {"top_k": 2.5}}, "top_k: "),
        ("chat", {"options": {"repeat_last_n": -2}}, "repeat_last_n: "),
        ("chat", {"format": {"$ref": "#/none"}}, "format: it does not compile"),
        ("chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, "messages[0].images: "),
        ("generate", {"suffix": "end"}, "suffix: this model has no markers"),
        ("generate", {"context": [99999]}, "context: the token 99999"),
        ("generate", {"raw": True, "system": "Be brief."}, "system: "),
        ("generate", {"prompt": "", "keep_alive": "soon"}, "keep_alive: "),
        ("generate", {"prompt": "7" * 9000}, "prompt is too long: the prompt has 90"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_before_any_line(api, route, fields, opening):
    usual = {"messages": QUESTION} if route == "chat" else {"prompt": "Hello"}
    with pytest.raises(ollama.ResponseError) as caught:
        next(getattr(api, route)("x", stream=True, **usual | fields))
    assert (caught.value.status_code, caught.value.error[: len(opening)]) == (400, opening)
