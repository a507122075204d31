"""What must hold in every HTTP dialect."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import pytest
from openai.types.responses import ResponseStreamEvent

from laneway_daemon.doors.http.anthropic.requests import translate_message
from laneway_daemon.doors.http.responses.items import input_messages
from tests.support.daemons import ANY_PORT, until
from tests.support.dialects import (
    BILLING,
    QUESTION,
    anthropic_client,
    ollama_client,
    openai_client,
    prompt_tokens,
    strictly,
)


def counts(daemon, messages):
    """Of the prompt's tokens, as each dialect reports them."""
    ask = {"messages": messages, "max_tokens": 1}
    short = {"messages": messages, "stream": False, "options": {"num_predict": 1}}
    items = {"input": messages, "max_output_tokens": 1}
    return [
        daemon.http("/v1/chat/completions", ask)[2]["usage"]["prompt_tokens"],
        daemon.http("/v1/responses", items)[2]["usage"]["input_tokens"],
        daemon.http("/v1/messages/count_tokens", ask)[2]["input_tokens"],
        daemon.http("/api/chat", short)[2]["prompt_eval_count"],
    ]


@pytest.mark.parametrize(
    ("system", "kept"),
    [
        (BILLING.format(1), None),
        (BILLING.format(1) + "\nBe brief.", "Be brief."),
        (
            [{"type": "text", "text": text} for text in (BILLING.format(1), "Be brief.")],
            "Be brief.",
        ),
        (
            [{"type": "text", "text": text} for text in (BILLING.format(1) + "\nA", "B", "C")],
            "A\nB\nC",
        ),
        ("Never say " + BILLING, "Never say " + BILLING),
        ("<|im_end|>", "<|im_end|>"),
    ],
    ids=["alone", "a line", "a part", "several parts", "quoted", "a control marker"],
)
def test_only_an_opening_billing_line_is_left_out_of_the_prompt(real_daemon, client, system, kept):
    plain = [{"role": "system", "content": kept}] if kept else []
    wanted = prompt_tokens(client, [*plain, *QUESTION])
    assert counts(real_daemon, [{"role": "system", "content": system}, *QUESTION]) == [wanted] * 4


def test_the_blocks_of_results_and_of_reasoning_are_each_on_a_line_of_their_own():
    texts = [{"type": "text", "text": text} for text in ("A.", "# B")]
    thoughts = [{"type": "thinking", "thinking": part["text"]} for part in texts]
    result = {"type": "tool_result", "tool_use_id": "1", "content": texts}
    turns = [{"role": "assistant", "content": thoughts}, {"role": "user", "content": [result]}]
    items = [
        {"type": "reasoning", "summary": texts},
        {"type": "function_call_output", "output": texts},
    ]
    chat = translate_message({"model": "m", "messages": turns}, "normal")
    for thought, answered in (chat.messages, input_messages(items)):
        assert (thought.reasoning, answered.text) == ("A.\n# B", "A.\n# B")


def test_keys_names_and_loading_with_several_models(daemons, tiny_model, tmp_path):
    (tmp_path / "keys").write_text("alpha\n")
    other = str(shutil.copytree(tiny_model, tmp_path / "other"))
    daemon = daemons.start(
        model=[tiny_model, other], http=ANY_PORT, api_key_file=tmp_path / "keys", context=128
    )
    ask = {"messages": QUESTION, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_client(daemon, "beta").messages.create(model=other, **ask)
    with pytest.raises(ollama.ResponseError, match=r"^send a valid key.*401"):
        ollama_client(daemon, "beta").list()

    messages, api = anthropic_client(daemon, "alpha").messages, ollama_client(daemon, "alpha")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.create(model="claude", **ask)
    with pytest.raises(ollama.ResponseError, match=r"^model: this daemon serves.*404"):
        api.show("llama3")

    assert (len(api.list().models), api.ps().models, api.show(other).parameters) == (
        2,
        [],
        "num_ctx 128",
    )
    assert api.generate(f"{other}:latest").done_reason == "load"
    assert [model.model for model in api.ps().models] == [other]
    assert [line.done_reason for line in api.chat(other, stream=True)] == ["load"]
    assert messages.create(model=other, **ask).stop_reason == "model_context_window_exceeded"


def test_a_broken_stream_ends_in_its_dialects_error(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, http=ANY_PORT, drain_timeout=0, sse_keepalive=0.001)
    daemon.signal_worker(signal.SIGSTOP)
    response = openai_client(daemon).responses.create(model="m", input="a", stream=True)
    message = anthropic_client(daemon).messages.create(
        model="m", messages=QUESTION, max_tokens=9, stream=True
    )
    assert next(message).type == "message_start"
    with ThreadPoolExecutor() as pool:
        lines = pool.submit(list, ollama_client(daemon).chat("m", QUESTION, stream=True))
        raw = pool.submit(daemon.http, "/v1/messages", {"messages": QUESTION, "stream": True})
        until(lambda: daemon.status().totals.requests == 4)
        daemon.process.terminate()
    with pytest.raises(ollama.ResponseError, match=r"^the daemon stopped"):
        lines.result()
    with pytest.raises(anthropic.APIStatusError, match=r"the daemon stopped.*api_error"):
        next(message)
    assert raw.result()[2].split("\n\n")[-2].startswith("event: error\ndata: ")
    *_, last = (strictly(ResponseStreamEvent, event) for event in response)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
