"""The socket, as a client of another language or a broken one meets it."""

import os
import random
import socket
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemons import ENDLESS, frame, until

HELLO = frame({"type": "hello", "protocol": 1})


def test_a_reply_is_started_chunks_and_finished(real_daemon):
    with real_daemon.raw() as raw:
        raw.send(
            type="generate", id=7, prompt="One, two,", options={"max_tokens": 2, "temperature": 0}
        )
        started, chunk, finished = raw.read_until("finished")
    assert raw.welcome == {
        "type": "welcome",
        "protocol": 1,
        "version": "0.1.0",
        "frame_limit_bytes": 4 * 2**20,
        "may_manage": True,
    }
    assert (started["type"], started["id"], started["ticket"]["max_tokens"]) == ("started", 7, 2)
    assert (chunk["text"], finished["last"]["text"], finished["finish_reason"]) == (
        " three",
        ",",
        "length",
    )


def test_a_newer_client_is_offered_this_protocol(real_daemon):
    with real_daemon.raw(greet=False) as raw:
        raw.send(type="hello", protocol=99)
        assert raw.read()["protocol"] == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (HELLO + (4 * 2**20 + 1).to_bytes(4, "big"), "over the limit of 4,194,304"),
        (HELLO + b"\0\0\0\x02\xc1\xc1", "not valid msgpack"),
        (HELLO + frame([1, 2]), "not a map"),
        (HELLO + frame({"type": "status"}), "needs a whole number as its id"),
        (
            HELLO + frame({"type": "generate", "id": 1, "prompt": [5], "options": ENDLESS}) * 2,
            "already in use",
        ),
        (frame({"type": "status", "id": 1}), "must be a hello"),
        (frame({"type": "hello", "protocol": 0}), "there is no protocol 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_garbage_costs_only_its_connection(real_daemon, client, data, message):
    with client.generate("Once", **ENDLESS) as bystander, real_daemon.raw(greet=False) as raw:
        raw.socket.sendall(data)
        *_, last = raw.frames
        assert last["type"] == "goodbye"
        assert message in last["message"]
        assert sum(len(next(bystander).tokens) for _ in range(3)) == 3


def test_half_frames_mangled_frames_and_descriptors_leave_nothing_behind(daemons, tiny_model):
    daemon, rng = daemons.start(model=tiny_model), random.Random(0)
    descriptors = Path(f"/proc/{daemon.process.pid}/fd")
    request = frame(
        {
            "type": "generate",
            "id": 1,
            "prompt": [5, 6],
            "options": {"max_tokens": 3, "stop": ["a"], "logits": True},
        }
    )
    with daemon.connect() as client:
        wanted = client.generate("hello", seed=1, max_tokens=9).result().tokens
        before = len(list(descriptors.iterdir()))
        for _ in range(300):
            data = bytearray(request[: rng.choice([None, rng.randrange(1, len(request))])])
            data[rng.randrange(len(data))] = rng.randrange(256)
            with daemon.raw() as raw, suppress(ConnectionError):
                socket.send_fds(raw.socket, [data], [0])
        assert client.generate("hello", seed=1, max_tokens=9).result().tokens == wanted
        until(lambda: len(list(descriptors.iterdir())) <= before)
        assert client.status().workers[0].restarts == 0
    assert "ERROR" not in daemon.log


def test_a_bad_request_fails_alone(real_daemon):
    with real_daemon.raw() as raw:
        raw.send(type="generate", id=1, prompt="a", options={"top_k": 2.5})
        raw.send(type="dance", id=2)
        raw.send(type="cancel", id=3)
        raw.send(type="tokenize", id=4, text="a")
        answers = [raw.read() for _ in range(3)]
    assert [(a["id"], a.get("code")) for a in answers] == [
        (1, "invalid_request"),
        (2, "invalid_request"),
        (4, None),
    ]
    assert answers[0]["message"].startswith("top_k: ")


def test_the_socket_is_private(real_daemon):
    assert stat.S_IMODE(real_daemon.socket.stat().st_mode) == 0o600


@pytest.mark.parametrize("state", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_stops_its_work(real_daemon, client, state):
    prompt = random.Random(state).choices(range(100, 999), k=6000 if state == "prefill" else 3)
    with real_daemon.raw() as raw:
        for number in range(40 if state == "queued" else 1):
            raw.send(
                type="generate",
                id=number,
                prompt=prompt,
                options={"max_tokens": 2000, "ignore_eos": True},
            )
        until(lambda: (s := client.status()).lanes and (s.queued == 8 or s.lanes[0].state == state))
    left = until(lambda: not (s := client.status()).lanes and not s.queued and s)
    client.generate([os.getpid() % 999], max_tokens=1).result()
    assert client.status().totals.computed_tokens - left.totals.computed_tokens <= 256 + 1  # a step


def test_a_client_that_stops_reading_pauses_only_its_own_lane_and_gives_it_up(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, lanes=1)
    options = {"max_tokens": 4000, "ignore_eos": True, "logprobs": 20, "seed": 1}
    with daemon.raw() as raw, daemon.connect() as client:
        raw.send(type="generate", id=1, prompt=[5], options=options | {"priority": "interactive"})
        until(lambda: [lane.state for lane in client.status().lanes] == ["paused"])
        wanted = client.generate([5], priority="background", **options).result().tokens
        assert client.status().totals.preemptions == 1
        *chunks, finished = raw.read_until("finished")[1:]
    assert [token for chunk in [*chunks, finished["last"]] for token in chunk["tokens"]] == wanted


def test_a_connection_has_a_limit_of_open_requests(daemons, tiny_model):
    with daemons.start(model=tiny_model, max_queue=1000, lanes=1).raw() as raw:
        for number in range(257):
            raw.send(
                type="generate", id=number, prompt=[5], options={"buffer_tokens": 9999, **ENDLESS}
            )
        refusal = next(answer for answer in raw.frames if answer["type"] == "failed")
    assert (refusal["id"], refusal["code"]) == (256, "overloaded")
