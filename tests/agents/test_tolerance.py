"""What real programs send is taken, and what is left out of it is reported."""

import gzip
import json
import re
import signal
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

import pytest
import zstandard

from tests.support.daemons import ANY_PORT
from tests.support.scripted import HI, LETTERS, events, rendered

CHAT, OLLAMA, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/api/chat",
    "/v1/messages",
    "/v1/responses",
)
SHORTEST = {
    CHAT: {"messages": [HI], "max_tokens": 2},
    OLLAMA: {"messages": [HI], "options": {"num_predict": 2}, "stream": False},
    MESSAGES: {"messages": [HI], "max_tokens": 2},
    RESPONSES: {"input": "hi", "max_output_tokens": 2},
    "/v1/completions": {"prompt": "hi"},
    "/infill": {"input_prefix": "hi", "n_predict": 2},
    "/tokenize": {"content": "hi"},
}
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
IGNORED = [
    *((route, {"novel": {"a": 1}}, "novel") for route in SHORTEST),
    (CHAT, {"promptCacheKey": "s", "id_slot": 0}, "promptCacheKey, id_slot"),
    (CHAT, {"samplers": ["top_k"], "verbosity": "low"}, "samplers, verbosity"),
    (CHAT, {"a\r\nSet-Cookie: é": 1}, "a%0D%0ASet-Cookie%3A%20%C3%A9"),
    (
        CHAT,
        {"messages": [HI | {"id": "1", "reasoning_details": [1]}]},
        "messages[].id, messages[].reasoning_details",
    ),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[type=web_search]"),
    (OLLAMA, {"tools": [{"type": "web_search"}]}, "tools[type=web_search]"),
    (OLLAMA, {"options": {"num_predict": 2, "novel": 1}}, "options.novel"),
    (MESSAGES, {"output_config": {"task_budget": {}}}, "output_config.task_budget"),
    (
        MESSAGES,
        {"tools": [{"type": "web_search_20250305", "name": "s"}]},
        "tools[type=web_search_20250305]",
    ),
    (RESPONSES, {"tools": [{"type": "web_search"}] * 2}, "tools[type=web_search]"),
    (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
    (RESPONSES, {"input": [HI, {"type": "web_search_call"}, HI]}, "input[type=web_search_call]"),
    (CHAT, {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
]


@pytest.mark.parametrize(("route", "fields", "listed"), IGNORED)
def test_what_is_ignored_is_listed_and_logged_once(daemon, route, fields, listed):
    for _ in range(2):
        status, headers, _ = daemon.http(route, SHORTEST[route] | fields)
        assert (status, headers["x-laneway-ignored"]) == (200, listed)
    assert daemon.log.count(f"ignoring {listed.split(', ')[0]} in") == 1
    assert "x-laneway-ignored" not in daemon.http(route, SHORTEST[route])[1]


def test_a_strict_daemon_refuses_all_of_that(daemons, model):
    daemon = daemons.start(model=model, http=ANY_PORT, strict_requests=True)
    statuses = [daemon.http(route, SHORTEST[route] | fields)[0] for route, fields, _ in IGNORED]
    assert statuses == [400] * len(IGNORED)
    assert {daemon.http(route, body)[0] for route, body in SHORTEST.items()} == {200}


def test_the_header_of_ignored_fields_stays_short(daemon):
    fields = {f"{number}{'é' * 99}": 1 for number in range(999)}
    status, headers, _ = daemon.http(CHAT, SHORTEST[CHAT] | fields)
    assert (status, len(headers["x-laneway-ignored"]) < 3000) == (200, True)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"min_tokens": 5}),
        (CHAT, {"guided_regex": "a"}),
        (CHAT, {"add_generation_prompt": False}),
        (MESSAGES, {"container": "c"}),
        (RESPONSES, {"conversation": "c"}),
        (OLLAMA, {"template": "{{ .Prompt }}"}),
        ("/infill", {"n_probs": 3}),
    ],
)
def test_a_known_field_that_cannot_be_honoured_is_refused_by_name(daemon, route, fields):
    status, _, body = daemon.http(route, SHORTEST[route] | fields)
    assert (status, next(iter(fields)) in json.dumps(body)) == (400, True)


def test_ollamas_fields_are_read_as_its_clients_mean_them(daemon, client):
    wanted = client.chat([HI], **LETTERS | {"top_p": 0.5, "max_tokens": 9}).result().text
    options = {"logit_bias": LETTERS["logit_bias"], "seed": 1.0, "stop": [""], "repeat_penalty": 0}
    beside = {"temperature": 1, "top_p": 0.5, "max_output_tokens": 9.0, "tool_choice": "auto"}
    body = {"messages": [HI | {"role": "User"}], "options": options, "shift": True, "stream": False}
    _, headers, reply = daemon.http(OLLAMA, body | beside)
    assert (reply["message"]["content"], "x-laneway-ignored" in headers) == (wanted, False)


def test_a_message_of_the_role_thinking_is_the_next_replys_reasoning(daemon, client):
    said = {"role": "assistant", "content": "Yes"}
    history = [HI, {"role": "thinking", "content": "Hm"}, said, HI]
    count = daemon.http(OLLAMA, SHORTEST[OLLAMA] | {"messages": history})[2]["prompt_eval_count"]
    whole = client.chat([HI, said | {"reasoning": "Hm"}, HI], max_tokens=0).result()
    assert count == whole.usage.prompt_tokens


@pytest.mark.parametrize("name", ["n_predict", "max_new_tokens", "max_tokens"])
def test_a_replys_length_has_other_names(daemon, name):
    body = {"prompt": "hi", "ignore_eos": True, name: 3.0}
    assert daemon.http("/v1/completions", body)[2]["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": [HI, CALL, {"role": "tool", "content": [{"type": "image_url"}]}]}),
        (OLLAMA, {"messages": [HI, CALL, {"role": "tool", "images": ["AAAA"]}]}),
        (
            MESSAGES,
            {
                "messages": [
                    HI,
                    USE,
                    {
                        "role": "user",
                        "content": [
                            {
                                "type": "tool_result",
                                "tool_use_id": "1",
                                "content": [{"type": "image", "source": {}}],
                            }
                        ],
                    },
                ]
            },
        ),
        (
            RESPONSES,
            {
                "input": [
                    HI,
                    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                    {"type": "function_call_output", "output": [{"type": "input_image"}]},
                ]
            },
        ),
    ],
)
def test_an_image_in_a_tools_result_becomes_a_note(daemon, client, route, fields):
    note = {
        "role": "tool",
        "content": "[An image was left out here, because this model reads only text.]",
    }
    count = (
        client.chat([HI, CALL, note], max_tokens=0, think=False if route == MESSAGES else None)
        .result()
        .usage.prompt_tokens
    )
    _, headers, body = daemon.http(route, SHORTEST[route] | fields)
    usage = body.get("usage", body)
    counted = ("prompt_tokens", "prompt_eval_count", "input_tokens", "cache_read_input_tokens")
    assert sum(usage.get(name, 0) for name in counted) == count
    assert headers["x-laneway-ignored"].startswith("tool_result[")


def test_half_an_emoji_is_read_as_the_replacement_character(daemon):
    chat = [{"role": "user", "content": "ok \ud83d, \ude00, \U0001f600, \\ud83d"}]
    assert "ok \ufffd, \ufffd, \U0001f600, \\ud83d<" in rendered(daemon, chat)


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("ZSTD", zstandard.compress)]
)
def test_a_compressed_body_is_read_and_held_to_the_limit(daemon, encoding, compress):
    def send(body):
        status, _, answer = daemon.http("/tokenize", body, Content_Encoding=encoding)
        return status, answer

    assert send(compress(b'{"text": "hi"}'))[1] == daemon.http("/tokenize", {"text": "hi"})[2]
    assert send(compress(b" " * 2**26))[0] == 413
    status, answer = send(b'{"text": "hi"}')
    assert (status, f"not valid {encoding.lower()}" in answer["error"]["message"]) == (400, True)


def test_another_encoding_is_named(daemon):
    status, _, body = daemon.http("/tokenize", b"x", Content_Encoding="br")
    assert (status, "'br'" in body["error"]["message"]) == (415, True)


@pytest.mark.parametrize(
    ("typed", "route"),
    [
        *(("/chat/completions", CHAT), ("/v1//chat/completions/", CHAT), ("/messages", MESSAGES)),
        *(("/v1/v1/messages", MESSAGES), ("//api/chat", OLLAMA), ("/api/api/chat", OLLAMA)),
        *(("/v1/api/chat", OLLAMA), ("/background/responses", RESPONSES)),
    ],
)
def test_a_base_address_as_people_type_it(daemon, typed, route):
    assert (
        daemon.http(typed, SHORTEST[route])[2].keys()
        == daemon.http(route, SHORTEST[route])[2].keys()
    )
    assert (
        daemon.http(typed, {"input": 1, "messages": 1})[2]
        == daemon.http(route, {"input": 1, "messages": 1})[2]
    )
    assert daemon.http(typed)[0] == 405


def test_a_name_in_a_path_is_found_after_a_prefix(daemon, model):
    assert daemon.http("/interactive/models/any")[2]["id"] == str(model)
    assert [daemon.http(path)[0] for path in ("/interactive/", "/urgent/v1/models")] == [200, 404]


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        *(
            (origin, 200)
            for origin in ("app://obsidian.md", "vscode-webview://a1", "tauri://localhost")
        ),
        *((origin, 403) for origin in ("null", "https://app.example", "chrome-extension://a")),
    ],
)
def test_a_desktop_programs_origin_is_admitted_and_a_pages_is_not(daemon, origin, status):
    got, headers, _ = daemon.http("/v1/models", Origin=origin)
    assert (got, headers["Access-Control-Allow-Origin"]) == (
        status,
        origin if status == 200 else None,
    )


@pytest.mark.parametrize("route", [CHAT, OLLAMA, MESSAGES, RESPONSES])
def test_a_full_context_has_the_words_that_agents_look_for(daemon, route):
    long = [{"role": "user", "content": "7" * 9000}]
    status, _, body = daemon.http(route, SHORTEST[route] | {"messages": long, "input": long})
    assert (status, "prompt is too long" in json.dumps(body)) == (400, True)
    assert "exceeds the available context size" in json.dumps(body)  # LiteLLM knows only this


@pytest.mark.parametrize("header", [{"originator": "codex_exec"}, {"User_Agent": "Codex/1"}])
def test_only_codex_is_told_of_a_full_context_in_an_event(daemon, header):
    body = {"input": "7" * 9000, "stream": True}
    assert daemon.http(RESPONSES, body)[0] == 400
    status, _, text = daemon.http(RESPONSES, body, **header)
    last = events(text)[-1]
    assert (status, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def open_stream(daemon, path, body, **headers):
    connection = HTTPConnection(daemon.url.removeprefix("http://"))
    connection.request("POST", path, json.dumps(body | {"stream": True}), headers)
    return connection, connection.getresponse()


def test_a_waiting_stream_gets_events_and_not_only_comments(daemons, model):
    daemon = daemons.start(model=model, http=ANY_PORT, sse_keepalive=0.01)
    daemon.signal_worker(signal.SIGSTOP)
    for route, kind in ((RESPONSES, "response.in_progress"), (MESSAGES, "ping")):
        connection, response = open_stream(daemon, route, SHORTEST[route])
        with closing(connection):
            kinds = (line for line in response if line.startswith(b"event: "))
            assert [next(kinds) for _ in range(5)][2:] == [f"event: {kind}\n".encode()] * 3


def test_a_header_a_path_a_key_and_a_model_each_set_the_priority(daemons, model, tmp_path):
    (tmp_path / "keys").write_text("plain\nperson interactive\nbatch background\n")
    tables = {
        "usual": {"source": str(model)},
        "chat": {"source": str(model), "priority": "interactive"},
    }
    daemon = daemons.start(
        model=list(tables), models=json.dumps(tables), http=ANY_PORT, api_key_file=tmp_path / "keys"
    )
    cases = [
        ("", "plain", "usual", None, "normal"),
        ("", "plain", "chat", None, "interactive"),
        ("", "person", "usual", None, "interactive"),
        ("", "batch", "chat", None, "background"),
        ("/interactive", "plain", "usual", None, "interactive"),
        ("/interactive", "batch", "usual", None, "background"),
        ("/background", "person", "chat", None, "background"),
        ("/background", "plain", "chat", "normal", "normal"),
    ]
    for prefix, key, name, header, wanted in cases:
        headers = {"x-api-key": key} | ({"x-laneway-priority": header} if header else {})
        body = {"model": name, "prompt": "hi", "max_tokens": 1}
        before = finished_by_priority(daemon)
        assert daemon.http(f"{prefix}/v1/completions", body, **headers)[0] == 200
        assert finished_by_priority(daemon) - before == {wanted: 1}


def finished_by_priority(daemon):
    text = daemon.http("/metrics", x_api_key="plain")[2]
    found = re.findall(r'first_token_seconds_count{priority="(\w+)"} (\d+)', text)
    return Counter({priority: int(count) for priority, count in found})


def test_ollamas_window_and_typical_p_reach_the_sampler(daemon, client):
    def reply(**options):
        body = {
            "messages": [HI],
            "options": LETTERS | {"num_predict": 40} | options,
            "stream": False,
        }
        return daemon.http(OLLAMA, body)[2]["message"]["content"]

    windowed = reply(presence_penalty=40, repeat_last_n=7)
    assert (len(set(windowed[:8])), windowed[8:]) == (8, windowed[:-8])
    assert reply(presence_penalty=40, repeat_last_n=0) == reply() != reply(typical_p=0.2)
    wanted = client.chat([HI], typical_p=0.2, max_tokens=40, **LETTERS).result()
    assert reply(typical_p=0.2) == wanted.text


INT64 = {
    "properties": {"n": {"type": "integer", "minimum": -9223372036854776000, "maximum": 2**64}}
}
BY_DATE = {"type": "object", "propertyNames": {"format": "date"}}
REFUSED = [HI, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, HI]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "parameters": INT64}}]}),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": INT64}]}),
        (CHAT, {"json_schema": INT64}),
        (CHAT, {"json_schema": BY_DATE}),
        (CHAT, {"stop": [""]}),
        (CHAT, {"stop": ""}),
        (MESSAGES, {"stop_sequences": [""]}),
        (CHAT, {"messages": REFUSED}),
        (RESPONSES, {"input": REFUSED}),
    ],
)
def test_what_other_languages_and_servers_write_is_taken(daemon, route, fields):
    status, headers, body = daemon.http(route, SHORTEST[route] | fields)
    assert (status, headers["x-laneway-ignored"]) == (200, None), body
