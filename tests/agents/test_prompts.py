"""Filling in the middle, continuing a message, and fitting a long chat."""

import pytest

import laneway
from laneway_abi.protocol.requests import Message, SourceFile
from laneway_daemon.doors.http.llama_server.writer import LineLimits
from laneway_daemon.text import channels
from laneway_daemon.text.infill import InfillLayout
from laneway_daemon.text.reasoning import continued_text
from laneway_daemon.text.truncation import shorten_chat
from tests.support import scripted as s
from tests.support.dialects import anthropic_client, ollama_client, openai_client
from tests.support.scripted import HI, LETTERS, byte, events, rendered

NINE = LETTERS | {"max_tokens": 9}


def spelt(text):
    return [byte(character) for character in text]


def test_every_way_to_fill_in_the_middle_sends_the_same_prompt(daemon, client):
    prompt = [s.BOS, s.PREFIX, *spelt("x<|"), s.SUFFIX, *spelt("y"), s.MIDDLE]
    wanted = client.generate(prompt, **NINE).result().text
    assert client.generate("x<|", suffix="y", **NINE).result().text == wanted
    completion = openai_client(daemon).completions.create(
        model="any", prompt="x<|", suffix="y", extra_body=NINE
    )
    options = LETTERS | {"num_predict": 9}
    generated = ollama_client(daemon).generate("any", "x<|", suffix="y", options=options)
    body = {"input_prefix": "x", "prompt": "<|", "input_suffix": "y", "n_predict": 9} | LETTERS
    whole, streamed = (daemon.http("/infill", body | {"stream": it})[2] for it in (False, True))
    assert completion.choices[0].text == generated.response == whole["content"] == wanted
    assert "".join(event["content"] for event in events(streamed)) == wanted
    assert (whole["tokens_evaluated"], whole["stop_type"]) == (len(prompt), "limit")
    shown = ollama_client(daemon).show("any")
    assert ("insert" in shown.capabilities, ".Suffix" in shown.template) == (True, True)


def test_a_marker_in_the_code_stays_text_and_one_in_the_reply_ends_it(client):
    quoted = client.generate("<|fim_middle|>", suffix="", logit_bias={s.FILE: 99}).result()
    assert (quoted.usage.prompt_tokens > 12, quoted.text, quoted.finish_reason) == (True, "", "eos")


def test_other_files_and_codestrals_order():
    files = [SourceFile("one", "a.py")]
    qwen = InfillLayout(dict(zip(s.TAGS, range(273, 280), strict=True)))
    assert qwen.parts("p", "s", files) == [
        *(s.REPOSITORY, "project\n", s.FILE, "a.py\none", s.FILE, "untitled\n"),
        *(s.PREFIX, "p", s.SUFFIX, "s", s.MIDDLE),
    ]
    assert InfillLayout({"[PREFIX]": 7, "[SUFFIX]": 8}).parts("p", "s", files) == [
        "one\n\n",
        8,
        "s",
        7,
        "p",
    ]


def test_a_warmed_cache_serves_each_keystroke(daemon):
    extra = [{"filename": "a.py", "text": "7" * 500, "time": 1}]
    fields = ["content", "timings/prompt_n", "truncated"]
    body = {
        "input_extra": extra,
        "input_prefix": "8" * 200,
        "input_suffix": "end",
        "response_fields": fields,
    }
    warmed = daemon.http("/infill", body | {"n_predict": 0})[2]
    assert (list(warmed), warmed["content"], warmed["timings/prompt_n"] > 700) == (fields, "", True)
    for typed in ("x", "xy", "xyz"):
        assert (
            daemon.http("/infill", body | {"n_predict": 1, "prompt": typed})[2]["timings/prompt_n"]
            == 6
        )
    _, headers, cut = daemon.http("/infill", body | {"input_extra": extra * 9, "n_predict": 1})
    assert (cut["truncated"], headers["x-laneway-dropped-messages"]) == (True, "2")


@pytest.mark.parametrize("size", [1, 2, 99])
@pytest.mark.parametrize(
    ("text", "passed"),
    [
        ("a\n  b\n\n \n\t\tc\n d\n  e", "a\n  b\n\n \n\t\tc\n"),
        ("a\nb", "a\n"),
        ("a\n  b\n ", "a\n  b\n "),
    ],
)
def test_a_reply_ends_before_a_line_that_is_indented_too_little(text, passed, size):
    limits = LineLimits(2, 0)
    pieces = [limits.feed(text[at : at + size], 0) for at in range(0, len(text), size)]
    assert "".join(pieces) + limits.finish() == passed


def test_a_late_reply_ends_with_its_line():
    limits = LineLimits(0, 500)
    assert [limits.feed(*each) for each in (("a\n", 7), ("b", 8), ("c\nd", 8), ("e", 8))] == [
        "a\n",
        "b",
        "c\n",
        "",
    ]


def test_a_limit_stops_the_lane(daemon):
    body = {"n_indent": 1, "n_predict": 4000, "temperature": 1, "seed": 1}
    reply = daemon.http("/infill", body | {"logit_bias": {byte("\n"): 50, byte("x"): 50}})[2]
    assert ("\nx" in reply["content"], reply["stop_type"], reply["tokens_predicted"] < 4000) == (
        False,
        "limit",
        True,
    )


def test_a_last_message_of_the_assistants_is_continued_in_every_dialect_that_has_that(
    daemon, client
):
    begun = [HI, {"role": "assistant", "content": "Sure: "}]
    prompt = rendered(daemon, begun, continue_final_message=True)
    assert prompt == "<s>[user]hi</s>[assistant]Sure: "
    wanted = client.generate(prompt, **NINE).result().text
    assert client.chat(begun, continue_final_message=True, **NINE).result().text == wanted
    message = anthropic_client(daemon).messages.create(
        model="any", messages=begun, max_tokens=9, extra_body=LETTERS
    )
    chatted = ollama_client(daemon).chat("any", begun, options=LETTERS | {"num_predict": 9})
    unthinking = (
        client.generate(prompt.replace("Sure", "<think></think>Sure"), **NINE).result().text
    )
    assert message.content[0].text == unthinking
    assert chatted.message.content == wanted
    assert rendered(daemon, [HI, begun[1] | {"prefix": True}]) == prompt
    assert rendered(daemon, begun, add_generation_prompt=False) == prompt
    assert rendered(daemon, begun) == f"{prompt}</s>[assistant]"
    empty = [HI, {"role": "assistant", "content": ""}]
    assert rendered(daemon, empty, continue_final_message=True) == rendered(daemon, [HI])
    with pytest.raises(laneway.Unsupported, match="json_schema: "):
        client.chat(begun, continue_final_message=True, json_schema={}).result()


@pytest.mark.parametrize(
    ("begun", "is_reasoning"),
    [({"reasoning": "Hm"}, True), ({"content": "It"}, False), ({"content": "<think>Hm"}, True)],
)
def test_a_continued_reply_goes_on_in_the_part_where_it_stopped(client, begun, is_reasoning):
    chat = [HI, {"role": "assistant"} | begun]
    spaces = {
        "logit_bias": {259: 99},
        "max_tokens": 2,
        "think": True,
        "continue_final_message": True,
    }
    result = client.chat(chat, **spaces | NINE).result()
    assert (bool(result.reasoning), bool(result.text)) == (is_reasoning, not is_reasoning)
    assert client.chat(chat, **spaces).result().text == ("" if is_reasoning else "  ")


@pytest.mark.parametrize(
    ("prompt", "reasoning", "content", "text"),
    [
        ("<think>\n", "", "A", "\n</think>\n\nA"),
        ("<think>\n", "R", "", "R"),
        ("<think>\n", "", "<think>R", "R"),
        ("x", "R", "A", "<think>R\n</think>\n\nA"),
        ("x", "", "A", "A"),
        ("</think>\n", "R", "A", "A"),
    ],
)
def test_the_start_of_a_reply_is_written_as_the_model_would(prompt, reasoning, content, text):
    assert continued_text(("<think>", "</think>"), prompt, reasoning, content) == text
    assert continued_text(channels.TAGS, channels.START, "", "A") == f"{channels.FINALS[0]}A"


def long_chat(turns):
    pairs = [(f"{n} " + "7" * 100, "8" * 100) for n in range(turns)]
    texts = [text for pair in pairs for text in pair][:-1]
    chat = [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
    ]
    return [{"role": "system", "content": "Rules"}, *chat]


def test_ollama_drops_old_turns_to_fit_and_says_so(daemon, client):
    def ask(chat, **fields):
        options = LETTERS | {"num_predict": 9} | fields.pop("options", {})
        return daemon.http(
            "/api/chat", {"messages": chat, "options": options, "stream": False} | fields
        )

    chat = long_chat(30)
    for options, room in (({}, 4096), ({"num_ctx": 1000}, 1000)):
        _, headers, reply = ask(chat, options=options)
        kept = [chat[0], *chat[1 + int(headers["x-laneway-dropped-messages"]) :]]
        assert (kept[1]["role"], reply["prompt_eval_count"] <= room) == ("user", True)
        assert reply["message"]["content"] == client.chat(kept, **NINE).result().text
    assert ask(chat, truncate=False)[0] == 400
    assert "x-laneway-dropped-messages" not in ask(chat[:2], options={"num_ctx": 8})[1]
    body = {"input": chat, "max_output_tokens": 1}
    assert daemon.http("/v1/responses", body)[0] == 400
    assert (
        "x-laneway-dropped-messages"
        in daemon.http("/v1/responses", body | {"truncation": "auto"})[1]
    )
    assert client.chat(chat, truncate=True, max_tokens=0).result().dropped_messages > 0


def test_a_growing_chat_is_cut_at_the_same_place_for_several_turns_and_keeps_most_of_its_room():
    def tokens(messages):
        return sum(len(message.text) for message in messages) // 4

    firsts = []
    for turns in range(50, 100):
        chat = [Message(**message) for message in long_chat(turns)]
        kept = shorten_chat(chat, 2000, lambda messages: tokens(messages) <= 2000)
        assert (1400 < tokens(kept) <= 2000, kept[0], kept[-1]) == (True, chat[0], chat[-1])
        firsts.append(kept[1].text)
    assert len(set(firsts)) <= 6


def test_an_agents_oldest_calls_go_with_their_results_and_its_task_stays():
    steps = [m for n in range(9) for m in (Message("assistant", f"{n}"), Message("tool", "r"))]
    chat = [Message("system", "s"), Message("user", "task"), *steps]
    assert shorten_chat(chat, 999, lambda kept: len(kept) <= 7) == chat[:2] + steps[-4:]


def test_generates_context_goes_on_as_a_chat_would_from_the_cache(daemon, client):
    api, options = ollama_client(daemon), LETTERS | {"num_predict": 5, "temperature": 0}
    first = api.generate("any", "7" * 100, system="Rules", options=options)
    second = api.generate("any", "next", system="Rules", context=first.context, options=options)
    earlier = f"<s>[system]Rules</s>[user]{'7' * 100}</s>[assistant]{first.response}"
    assert client.detokenize(second.context[:-5]) == f"{earlier}</s>[user]next</s>[assistant]"
    assert second.context[: len(first.context)] == first.context


def test_a_context_that_is_too_long_loses_its_oldest_tokens(daemon):
    body = {"prompt": "7" * 1800, "stream": False, "options": LETTERS | {"num_predict": 5}}
    dropped = []
    for _ in range(4):
        _, headers, reply = daemon.http("/api/generate", body)
        body["context"] = reply["context"]
        dropped.append(headers["x-laneway-dropped-messages"])
    assert (dropped, body["context"][0]) == ([None, None, "1", "1"], s.BOS)
    assert 3000 < len(body["context"]) < 4096


def test_llama_servers_routes_tokenize_and_describe(daemon, client):
    def tokens(text, **fields):
        return daemon.http("/tokenize", {"content": text} | fields)[2]["tokens"]

    assert (tokens("</s>"), tokens("</s>", add_special=False)) == ([s.BOS, s.EOS], [s.EOS])
    assert s.EOS not in tokens("</s>", parse_special=False)
    assert tokens("é", with_pieces=True)[-1] == {"id": byte("\xa9"), "piece": [0xA9]}
    assert daemon.http("/props")[2]["default_generation_settings"]["n_ctx"] == 4096
    completed = daemon.http("/completion", {"prompt": "hi", "n_predict": 9} | LETTERS)[2]
    assert completed["content"] == client.generate("hi", **NINE).result().text
