"""The HTTP door itself: access, limits, load and departures."""

import asyncio
import codecs
import json
import os
import signal
import socket
from collections import Counter
from contextlib import contextmanager

import aiohttp
import pytest

from laneway_abi.processes.children import EXIT_BAD_SETTINGS
from laneway_daemon.doors.keys import find_key, read_keys
from laneway_daemon.settings import SettingsError
from tests.support import tiny
from tests.support.daemons import ANY_PORT, ENDLESS, until

NO_DRAFTS = {"repetition_penalty": 100}  # so a step is one token for each lane
SHORT = {"prompt": "hello there, all of you", "max_tokens": 2, "ignore_eos": True}


@contextmanager
def request_in_flight(daemon, body):
    data = json.dumps(body)
    with socket.create_connection(("127.0.0.1", int(daemon.url.rpartition(":")[2]))) as sock:
        sock.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        with sock.makefile("rb") as lines:
            yield lines


def test_tokenize_detokenize_and_health(real_daemon, client):
    tokens = client.tokenize("naïve 🙂")
    for name in ("text", "content", "prompt"):
        assert real_daemon.http("/tokenize", {name: "naïve 🙂", "model": "any"})[2] == {
            "tokens": tokens,
            "count": len(tokens),
        }
    assert real_daemon.http("/detokenize", {"tokens": tokens})[2]["text"] == "naïve 🙂"
    assert real_daemon.http("/health")[::2] == (200, {"status": "ok"})


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "message"),
    [
        ("/nowhere", None, {}, 404, "no route"),
        ("/tokenize", None, {}, 405, "takes POST"),
        ("/tokenize", b"{oops", {}, 400, "not valid JSON"),
        ("/tokenize", b'"\xff"', {}, 400, "not valid JSON in UTF-8"),
        ("/tokenize", b"[]", {}, 400, "must be a JSON object"),
        ("/tokenize", b'{"text":' + b"[" * 10**6, {}, 400, "nests deeper than the limit of 64"),
        ("/tokenize", b"[" * 60 + b'"' + b'{\\"' * 10**6, {}, 400, "not valid JSON"),
        ("/tokenize", b"{}", {"Content_Length": str(10**10)}, 413, "over the limit of 4,194,304"),
        ("/tokenize", b"{}", {"x_laneway_priority": "vip"}, 400, "x-laneway-priority"),
        ("/health", None, {"Host": "rebound.example:80"}, 403, "--allow-host"),
        ("/health", None, {"Host": "localhost.example"}, 403, "--allow-host"),
        ("/health", None, {"Origin": "https://site.example"}, 403, "--allow-origin"),
        ("/health", None, {"Origin": "null"}, 403, "--allow-origin"),
        (
            "/health",
            None,
            {"Origin": "http://localhost:1", "Host": "localhost:2"},
            403,
            "--allow-origin",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_status_and_cause(real_daemon, path, body, headers, status, message):
    got, _, answer = real_daemon.http(path, body, **headers)
    assert got == status
    assert message in answer["error"]["message"]


def test_brackets_in_text_a_bom_and_this_machines_names_pass(real_daemon):
    assert (
        real_daemon.http(
            "/tokenize", codecs.BOM_UTF8 + json.dumps({"text": '\\"[{' * 99}).encode()
        )[0]
        == 200
    )
    for host in ("LOCALHOST:9", "[::1]:9", "127.0.0.2"):
        assert real_daemon.http("/health", Host=host, Origin=f"http://{host}")[0] == 200


def test_keys_decide_who_enters_at_what_priority_and_with_whose_cache(
    daemons, tiny_model, tmp_path
):
    (tmp_path / "keys").write_text("alpha\nbeta background\n")
    daemon = daemons.start(
        model=tiny_model,
        http=ANY_PORT,
        api_key_file=tmp_path / "keys",
        allow_host="box.example",
        allow_origin="https://app.example",
    )
    for path in ("/v1/models", "/metrics"):
        for wrong in ("", "Bearer alph", "Bearer alpha2", "Basic alpha", "Bearer é"):
            status, headers, body = daemon.http(path, Authorization=wrong)
            assert (status, headers["WWW-Authenticate"], body["error"]["code"]) == (
                401,
                "Bearer",
                "invalid_api_key",
            )
    assert daemon.http("/health", Host="Box.example:80")[0] == 200
    status, headers, _ = daemon.http(
        "/v1/completions",
        method="OPTIONS",
        Origin="https://app.example",
        Access_Control_Request_Headers="authorization",
    )
    assert (
        status,
        headers["Access-Control-Allow-Origin"],
        headers["Access-Control-Allow-Headers"],
    ) == (204, "https://app.example", "authorization")

    usages = [
        daemon.http("/v1/completions", SHORT, Authorization=f"bearer {key}")[2]["usage"]
        for key in ("alpha", "beta", "alpha")
    ]
    assert [bool(usage["prompt_tokens_details"]["cached_tokens"]) for usage in usages] == [
        False,
        False,
        True,
    ]

    for key in ("alpha", "beta"):
        daemon.http(
            "/v1/completions",
            SHORT,
            Authorization=f"Bearer {key}",
            x_laneway_priority="Interactive",
        )
    metrics = daemon.http("/metrics", Authorization="Bearer beta")[2]
    for priority, count in (("interactive", 1), ("normal", 2), ("background", 2)):
        assert f'laneway_first_token_seconds_count{{priority="{priority}"}} {count}.0' in metrics


def test_a_key_file_as_people_save_it(tmp_path):
    (tmp_path / "keys").write_bytes(
        codecs.BOM_UTF8 + b"# keys\r\n\r\n  a#1 \r\nb\tBackground\t# the indexer\r\n"
    )
    keys = read_keys(tmp_path / "keys")
    assert [find_key(keys, key).highest for key in ("a#1", "b")] == ["interactive", "background"]
    assert (len(keys), find_key(keys, ""), find_key(keys, "B")) == (2, None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "lists no API key"),
        ("a\nSECRET urgent", "line 2"),
        ("SECRET,normal", "line 1"),
        ("SECRET\nSECRET normal", "twice"),
    ],
)
def test_a_bad_key_file_is_refused_without_quoting_it(tmp_path, text, message):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(SettingsError, match=message) as caught:
        read_keys(tmp_path / "keys")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("address", "message"), [("0.0.0.0:0", "give --api-key-file"), ("8080", "give HOST:PORT")]
)
def test_listening_beyond_loopback_needs_a_key(daemons, address, message):
    daemon = daemons.prepare(http=address).launch()
    assert (daemon.process.wait(), message in daemon.log) == (EXIT_BAD_SETTINGS, True)


def test_500_clients_are_each_served_or_told_to_retry(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, http=ANY_PORT)
    worker = daemon.signal_worker(signal.SIGSTOP)  # so that all 500 are there at once

    async def visit(session, stream):
        async with session.post(
            f"{daemon.url}/v1/completions", json=SHORT | {"stream": stream}
        ) as response:
            body = await response.text()
            if response.status == 429:
                refused.append(response.headers["Retry-After"])
                if len(refused) == 500 - 288:
                    os.kill(worker, signal.SIGCONT)
            return response.status, '"finish_reason":"length"' in body

    async def crowd():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(visit(session, n % 2 == 0) for n in range(500)))

    refused = []
    assert Counter(asyncio.run(crowd())) == {(200, True): 32 + 256, (429, False): 212}
    assert set(refused) == {"1"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_lanes_within_a_step(daemons, tmp_path, stream):
    daemon = daemons.start(http=ANY_PORT, trace=tmp_path / "trace.json")
    body = {"prompt": "Once", "n": 2, "stream": stream, **NO_DRAFTS, **ENDLESS}
    with request_in_flight(daemon, body):
        until(lambda: [lane.state for lane in daemon.status().lanes] == ["decode"] * 2)
        worker = daemon.signal_worker(signal.SIGSTOP)
    try:
        until(lambda: not daemon.status().lanes)
    finally:
        os.kill(worker, signal.SIGCONT)
    daemon.http("/v1/completions", {"prompt": [5], "max_tokens": 1})
    daemon.process.terminate()
    daemon.process.wait()
    events = json.loads((tmp_path / "trace.json").read_text())
    cancels = {event["tid"]: event["ts"] for event in events if event["name"] == "cancel"}
    assert len(cancels) == 2
    for lane, left in cancels.items():
        steps = [e for e in events if e["name"] == "decode" and e["tid"] == lane]
        assert sum(e["args"]["tokens"] for e in steps if e["ts"] + e["dur"] > left) <= 1


def test_a_client_that_stops_reading_pauses_its_lanes(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, http=ANY_PORT)
    body = {"prompt": "a", "n": 16, "logprobs": 20, "stream": True, **ENDLESS}
    with request_in_flight(daemon, body) as lines, daemon.connect() as client:
        until(lambda: [lane.state for lane in client.status().lanes] == ["paused"] * 16)
        generated = client.status().totals.generated_tokens
        until(
            lambda: (
                all(lines.readline() for _ in range(3000))
                and client.status().totals.generated_tokens > generated + 100
            )
        )


def test_a_long_wait_is_filled_with_comments_and_health_tells_the_truth(daemons, tmp_path):
    model = tiny.write_checkpoint(tmp_path / "model")
    daemon = daemons.start(model=model, http=ANY_PORT, sse_keepalive=0.01, cache_dir=tmp_path)
    worker = daemon.signal_worker(signal.SIGSTOP)
    with request_in_flight(daemon, SHORT | {"stream": True}) as lines:
        assert next(line for line in lines if line.startswith((b":", b"data"))) == b": waiting\n"
        os.truncate(next(tmp_path.glob("*.weights")), 10)
        os.truncate(model / "model.safetensors", 10)  # or the next request would pack it again
        os.kill(worker, signal.SIGKILL)
        last = next(line for line in lines if line.startswith(b"data"))
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "worker_failed"
    assert daemon.http("/v1/completions", SHORT)[0] == 503
    assert daemon.http("/health")[::2] == (503, {"status": "unavailable"})


def test_a_request_that_outlasts_the_drain_is_told_so(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, http=ANY_PORT, drain_timeout=0, lanes=2, max_queue=0)
    assert daemon.http("/v1/completions", SHORT | {"n": 3})[2]["error"]["param"] == "n"
    daemon.signal_worker(signal.SIGSTOP)
    with (
        request_in_flight(daemon, SHORT) as whole,
        request_in_flight(daemon, SHORT | {"stream": True}) as streamed,
    ):
        until(lambda: daemon.status().totals.requests == 2)
        daemon.process.terminate()
        assert whole.readline().startswith(b"HTTP/1.1 503")
        assert b'"code":"shutting_down"' in streamed.read()
    assert daemon.process.wait() == 0
