"""Starting and stopping."""

import asyncio
import os
import time
from pathlib import Path

import pytest

import laneway
from laneway._cli.ready import connect_when_ready
from laneway_abi.processes.children import EXIT_CANNOT_START
from laneway_abi.protocol.requests import Tokenize
from laneway_daemon.backend import Caller
from laneway_daemon.configuration import load_settings
from laneway_daemon.packer import Packer, prepare_task
from laneway_daemon.served import ServedModels
from laneway_daemon.serving.service import Service
from tests.support import tiny
from tests.support.daemons import ENDLESS, children_of, is_running, until


@pytest.mark.parametrize(
    ("flags", "damage", "message"),
    [
        ({}, "model.safetensors", "model.safetensors is damaged"),
        ({}, "tokenizer.json", "tokenizer.json cannot be loaded"),
        ({"context": 5000}, None, "--context 5000 is more than the model's 4096"),
        ({"kernels": "neon" if os.uname().machine == "x86_64" else "avx2"}, None, "cannot run the"),
    ],
)
def test_a_failed_load_says_why_and_exits(daemons, tmp_path, flags, damage, message):
    tiny.write_checkpoint(tmp_path)
    if damage:
        os.truncate(tmp_path / damage, 100)
    daemon = daemons.prepare(model=tmp_path, **flags).launch()
    assert daemon.process.wait() == EXIT_CANNOT_START
    (error,) = (line for line in daemon.log.splitlines() if " ERROR " in line)
    assert message in error
    assert "Traceback" not in daemon.log
    assert not daemon.socket.exists()


def test_a_request_that_comes_as_a_failed_start_winds_down_is_given_the_cause(tmp_path):
    async def come_late():
        flags = [f"--model={tmp_path}/absent", f"--state-dir={tmp_path}", f"--cache-dir={tmp_path}"]
        settings = load_settings(flags, {})
        service = Service(ServedModels(settings))
        try:
            (model,) = service.models
            await service.preload(model.name, Packer(prepare_task(settings, model.spec)))
            await service.drain()
            service.submit(Tokenize(1, ""), Caller("uid:0", 0), print)
        finally:
            await service.stop()

    with pytest.raises(laneway.Unavailable, match="there is no folder"):
        asyncio.run(come_late())


def test_the_wait_for_a_private_daemon_ends_when_that_drains(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, drain_timeout=600)
    with (
        daemon.connect() as client,
        client.generate("hello", logits=True, ignore_eos=True) as stream,
    ):
        next(stream)
        daemon.process.terminate()
        until(lambda: not client.status().ready)
        assert connect_when_ready(daemon.process, daemon.socket) is None


def test_a_second_daemon_on_a_live_socket_is_refused(daemons, real_daemon):
    for _ in range(2):
        second = daemons.prepare(socket=real_daemon.socket).launch()
        assert second.process.wait() == EXIT_CANNOT_START
        assert "another daemon is serving" in second.log
        assert real_daemon.status().pid == real_daemon.process.pid
        Path(f"{real_daemon.socket}.lock").unlink()


def test_a_file_in_the_sockets_place_is_left_alone(daemons):
    daemon = daemons.prepare()
    daemon.socket.write_text("notes")
    assert daemon.launch().process.wait() == EXIT_CANNOT_START
    assert (daemon.socket.read_text(), "cannot listen on" in daemon.log) == ("notes", True)


def test_a_downloaded_model_starts_without_the_network(daemons, real_daemon, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert daemons.start().status().fingerprint == real_daemon.status().fingerprint


def test_requests_wait_while_the_model_loads(daemons):
    with daemons.prepare().launch().connect(wait_s=60) as client:
        status, stream = client.status(), client.generate("Hello", max_tokens=1, ignore_eos=True)
        assert (status.ready, status.detail) == (False, "loading the model")
        assert stream.result().tokens


def test_sigterm_refuses_new_requests_and_lets_the_running_ones_finish(daemons, tiny_model):
    daemon = daemons.start(model=tiny_model, drain_timeout=600)
    children = children_of(daemon.process.pid)
    with daemon.connect() as client:
        stream = client.generate("hello", logits=True, max_tokens=30, ignore_eos=True)
        next(stream)
        daemon.process.terminate()
        until(lambda: daemon.status().detail == "shutting down")  # on new connections too
        with pytest.raises(laneway.ShuttingDown):
            client.generate("hello").result()
        assert len(stream.result().tokens) == 30
    assert daemon.process.wait() == 0
    assert not any(map(is_running, children))
    assert not daemon.socket.exists()


@pytest.mark.long
def test_sigterm_in_a_long_prefill_exits_at_the_deadline_and_the_stream_resumes(
    daemons, client, reference
):
    request = reference["tokens"], {"seed": 1, "max_tokens": 3}
    daemon = daemons.start(drain_timeout=0, threads=1)
    with daemon.connect() as moved:
        stream = moved.generate(request[0], **request[1])
        until(lambda: moved.status().lanes)
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        daemon.launch(threads=2)
        assert stream.result().tokens == client.generate(request[0], **request[1]).result().tokens
        assert moved.status().totals.requests == 1


def test_an_idle_daemon_sleeps_in_every_thread(daemons, tiny_model):
    """A thread that polls or spins is scheduled again and again, and never stands still."""
    daemon = daemons.start(model=tiny_model, hang_timeout=3600)
    with daemon.connect() as client:
        with client.generate("hello", **ENDLESS) as stream:
            next(stream)
        stream.result()
        pids = [daemon.process.pid, *children_of(daemon.process.pid)]

        def times_scheduled():
            threads = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
            lines = [
                line for thread in threads for line in (thread / "status").read_text().splitlines()
            ]
            return [line for line in lines if "ctxt_switches" in line or line.startswith("State")]

        def stands_still():
            before = times_scheduled()
            time.sleep(1.5)
            return before == times_scheduled() and not any("running" in line for line in before)

        until(stands_still)
