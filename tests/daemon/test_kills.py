"""Any process may be killed."""

import fcntl
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import ENDLESS, children_of, is_running, until

OPTIONS = {"seed": 5, "max_tokens": 60, "temperature": 1.0, "ignore_eos": True}
# With logits, a lane runs at most eight tokens ahead of its reader, so a kill lands inside it.
PACED = {"logits": True, **OPTIONS}


def read(stream, count):
    return [next(stream) for _ in range(count)]


def test_streams_go_on_unchanged_through_worker_kills(daemons, client):
    prompts = ["Once upon a time", "The sea", "def main():"]
    wanted = [list(client.generate(prompt, **PACED)) for prompt in prompts]
    daemon = daemons.start()
    with daemon.connect() as victim:
        streams, got = [victim.generate(prompt, **PACED) for prompt in prompts], [[], [], []]
        for _ in range(4):
            for stream, deltas in zip(streams, got, strict=True):
                deltas += read(stream, 11)
            daemon.signal_worker()
        for stream, deltas, solo in zip(streams, got, wanted, strict=True):
            deltas += stream
            assert deltas == solo
            assert np.array_equal([d.logits for d in deltas], [d.logits for d in solo])
        assert victim.status().workers[0].restarts == 4
    assert daemon.log.count("WARNING laneway_daemon.restarts: worker 0 was ended by signal 9") == 4


def test_a_hung_worker_is_replaced(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, hang_timeout=1)
    with daemon.connect() as client:
        wanted = client.generate("hello", **OPTIONS).result().tokens
        stream = client.generate("hello", **PACED)
        next(stream)
        hung = daemon.signal_worker(signal.SIGSTOP)
        assert stream.result().tokens == wanted
    assert not is_running(hung)
    assert "stopped answering" in daemon.log


@pytest.mark.long
def test_a_request_that_keeps_killing_its_worker_fails_and_the_daemon_goes_on(daemons, reference):
    daemon = daemons.start(prefill_chunk=8192, threads=1, kernels="portable")  # steps of a second
    with daemon.connect() as client:
        stream = client.generate(reference["tokens"] * 7)
        for deaths in range(3):
            until(
                lambda deaths=deaths: (
                    (s := client.status()).lanes and s.workers[0].restarts == deaths
                )
            )
            daemon.signal_worker()
        with pytest.raises(
            laneway.WorkerFailed, match="ran alone in a worker that was ended by signal 9"
        ):
            stream.result()
        assert client.generate("Hello", max_tokens=1, ignore_eos=True).result().tokens


@pytest.mark.long
def test_when_no_worker_can_start_requests_fail_with_the_reason(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, kv_tokens=10**7)  # 2.6 GB, nearly all untouched
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA)
    with daemon.connect() as client:
        stream = client.generate("hello", **PACED)
        next(stream)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (2 * 10**9, limits[1]))
        daemon.signal_worker()
        for failing in (lambda: stream, lambda: client.generate("hello")):
            with pytest.raises(
                laneway.WorkerFailed, match=r"no worker can start: .*cannot map a KV pool"
            ):
                failing().result()
        assert (client.status().ready, client.status().detail[:19]) == (
            False,
            "no worker can start",
        )
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, limits)
        until(lambda: client.status().ready)
        assert client.generate("hello", **OPTIONS).result().tokens


@pytest.mark.long
def test_the_text_process_is_replaced_after_a_kill_or_an_endless_template(daemons, tmp_path):
    forever = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'spin' %}" + forever + "{% endif %}ok"
    daemon = daemons.start(
        model=tiny.write_checkpoint(tmp_path, template=template), template_timeout=1
    )
    with daemon.connect() as client:
        wanted = client.tokenize("hello")
        (text,) = (
            pid
            for pid, module in children_of(daemon.process.pid).items()
            if module.endswith("text")
        )
        os.kill(text, signal.SIGKILL)
        assert client.tokenize("hello") == wanted
        with pytest.raises(laneway.InvalidRequest, match="did not finish within 1 s"):
            client.chat([{"role": "user", "content": "spin"}]).result()
        assert client.chat([{"role": "user", "content": "hello"}], **OPTIONS).result().tokens


@pytest.mark.long
def test_a_stream_outlives_the_daemon_inside_a_character_and_a_held_stop_string(
    daemons, tiny_model
):
    """Only the two bytes of "é" can be drawn, so nearly every cut falls inside one or the other."""
    bias = {tiny.FIRST_BYTE + byte: 10_000 for byte in "é".encode()}
    options = PACED | {
        "logit_bias": bias,
        "temperature": 100,
        "stop": ["é" * 40, "\ufffd" * 40],
        "max_tokens": 80,
        "seed": None,
        "logprobs": 1,
    }
    daemon = daemons.start(model=tiny_model)
    with daemon.connect() as client:
        stream, deltas = client.generate("hello", **options), []
        for count in (9, 10, 11, 12, 13):
            deltas += read(stream, count)
            daemon.kill()
            daemon.launch()
        deltas += stream
        result = stream.result()
        solo = client.generate("hello", **options | {"seed": result.seed})
        solo_deltas = list(solo)
    assert deltas == solo_deltas
    assert np.array_equal([d.logits for d in deltas], [d.logits for d in solo_deltas])
    assert (result.text, result.usage.generated_tokens) == (solo.result().text, 80)


def test_a_daemon_with_another_fingerprint_refuses_the_resume(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model)
    with daemon.connect() as client:
        stream = client.generate("hello", **PACED)
        next(stream)
        daemon.kill()
        daemon.launch(weights="q4")
        with pytest.raises(laneway.Unavailable, match="another fingerprint"):
            stream.result()
        assert client.generate("hello", **OPTIONS).result().tokens


@pytest.mark.parametrize("pool", [96, 32])
def test_a_stream_resumes_in_a_smaller_pool_if_what_it_has_so_far_fits(daemons, tiny_model, pool):
    daemon, options = daemons.start(model=tiny_model, kv_tokens=128), PACED | {"max_tokens": None}
    with daemon.connect() as client:
        wanted = client.generate([5] * 20, **options).result().tokens
        stream = client.generate([5] * 20, **options)
        read(stream, 20)
        daemon.kill()
        daemon.launch(kv_tokens=pool)
        if pool == 32:
            with pytest.raises(laneway.ContextExceeded, match="the resumed request"):
                stream.result()
        else:
            result = stream.result()
            assert (result.tokens, result.finish_reason) == (wanted[: pool - 20], "length")


def test_the_client_gives_up_after_its_limit_and_works_again_later(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model)
    with daemon.connect(reconnect_s=0.1) as client:
        stream, cancelled = client.generate("hello", **PACED), client.generate("hello", **PACED)
        first = next(stream), next(cancelled)
        os.kill(daemon.process.pid, signal.SIGSTOP)
        cancelled.cancel()
        daemon.kill()
        with pytest.raises(laneway.Unavailable, match=r"not back within 0\.1 s"):
            stream.result()
        assert (cancelled.result().finish_reason, cancelled.result().tokens[:1]) == (
            "cancelled",
            first[1].tokens,
        )
        daemon.launch().wait_ready()
        assert client.status().ready


@pytest.mark.parametrize("moment", ["loading", "idle", "decoding"])
def test_a_killed_daemon_leaves_nothing_and_its_socket_is_taken_over(
    daemons, tiny_model, tmp_path, moment
):
    lock = daemons.enter_context((tmp_path / "lock").open("w"))
    if moment == "loading":
        fcntl.flock(lock, fcntl.LOCK_EX)  # the packer waits for it
    daemon = daemons.prepare(model=tiny_model, cache_dir=tmp_path).launch()
    with daemon.connect(wait_s=60) as client:
        if moment == "loading":
            until(lambda: "laneway_engine.checkpoint" in children_of(daemon.process.pid).values())
        else:
            daemon.wait_ready()
            daemon.signal_worker(signal.SIGSTOP if moment == "idle" else signal.SIGCONT)
        if moment == "decoding":
            next(client.generate("Once", logits=True, **ENDLESS))
        children = children_of(daemon.process.pid)
        daemon.kill()
    lock.close()
    assert len(children) >= 2
    until(lambda: not any(map(is_running, children)))
    assert list(Path("/dev/shm").glob("laneway-*")) == []
    assert daemon.socket.is_socket()
    assert daemon.launch().wait_ready().status().pid == daemon.process.pid
