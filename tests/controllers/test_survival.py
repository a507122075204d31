"""A controlled request gives the same deltas through lateness, preemption and any kill."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import children_of, is_running, until
from tests.support.guests import DRAW, do, edit

pytestmark = pytest.mark.controllers

STORE = 'store {"WriteVar": {"name": "x", "value": "21", "op": "Append"}}'
STRETCH = [*[do(DRAW)] * 5, STORE, "show", do(edit(2, [40, 41]))]
LINES = [*STRETCH, do(edit(), edit(), edit(0, [42])), *STRETCH * 12]
OPTIONS = {"seed": 4, "temperature": 1}


def spawner_of(daemon):
    children = children_of(daemon.process.pid)
    return next((p for p, name in children.items() if name == "laneway_engine.controllers"), None)


def guest_of(daemon):
    """The process of its only controlled request."""
    return until(lambda: (pid := spawner_of(daemon)) and max(children_of(pid), default=None))


def kill_guest(daemon):
    os.kill(guest_of(daemon), signal.SIGKILL)


KILLS = {
    "worker": lambda daemon: daemon.signal_worker(),
    "guest": kill_guest,
    "spawner": lambda daemon: os.kill(spawner_of(daemon), signal.SIGKILL),
    "daemon": lambda daemon: (daemon.kill(), daemon.launch()),
    "drain": lambda daemon: (daemon.process.terminate(), daemon.process.wait(), daemon.launch()),
}


@pytest.mark.parametrize("victim", KILLS)
def test_the_deltas_are_the_same_through_kills(daemons, script, victim):
    wanted = list(script(*LINES, **OPTIONS))
    daemon = daemons.start(allow_controllers=True, drain_timeout=0)
    with daemon.connect() as client:
        stream, got = script(*LINES, on=client, **OPTIONS), []
        for _ in range(2):
            got += [next(stream) for _ in range(30)]
            os.kill(guest := guest_of(daemon), signal.SIGSTOP)  # so the kill lands inside it
            got += [next(stream) for _ in range(len(stream._reply.unread))]
            KILLS[victim](daemon)
            if victim == "worker":
                os.kill(guest, signal.SIGCONT)
            else:
                until(lambda guest=guest: not is_running(guest))
        assert [*got, *stream] == wanted
        assert stream.result().storage == {"x": b"!" * 37}


@pytest.mark.parametrize(
    "flags", [{"lanes": 1}, {"lanes": 4, "context": 96, "kv_tokens": 128}, {"workers": 2}]
)
def test_the_deltas_are_the_same_with_too_little_room_or_two_workers(daemons, script, flags):
    lines = LINES[:40]
    with daemons.start(allow_controllers=True, **flags).connect() as client:
        stream = script(*lines, on=client, priority="background", **OPTIONS)
        got = [next(stream) for _ in range(10)]
        client.generate("Hello", priority="interactive", max_tokens=60, ignore_eos=True).result()
        assert [*got, *stream] == list(script(*lines, **OPTIONS))
        assert client.status().totals.preemptions or "workers" in flags


def test_a_late_controller_holds_back_only_its_own_lane(daemons, script):
    flags = {"controller_timer_ms": 1, "controller_late_steps": 1000, "controller_requests": 1}
    daemon = daemons.start(allow_controllers=True, **flags)
    with daemon.connect() as client:
        late = script(do(DRAW), *["spin 60", do(DRAW)] * 12, on=client, **OPTIONS)
        next(late)
        os.kill(guest := guest_of(daemon), signal.SIGSTOP)
        assert len(client.generate("Hi", max_tokens=30, ignore_eos=True).result().tokens) == 30
        until(lambda: [lane.state for lane in client.status().lanes] == ["paused"])
        with pytest.raises(laneway.Overloaded, match="--controller-requests"):
            script(on=client).result()
        assert "Seccomp:\t2" in Path(f"/proc/{guest}/status").read_text()
        os.kill(guest, signal.SIGCONT)
        assert late.result().tokens == script(*[do(DRAW)] * 13, **OPTIONS).result().tokens


def test_a_replay_that_goes_another_way_is_an_error(daemons, script):
    daemon = daemons.start(allow_controllers=True, controller_timer_ms=0.001)
    with daemon.connect() as client:
        stream = script("clock", *[do(DRAW)] * 2000, on=client)
        next(stream)
        kill_guest(daemon)
        with pytest.raises(laneway.Unavailable, match="went another way"):
            stream.result()


def test_a_process_that_hangs_is_replaced_and_one_that_keeps_dying_fails(
    daemons, tiny_model, script
):
    flags = {"controller_compile_timeout": 2, "controller_forks": 1, "hang_timeout": 1}
    daemon = daemons.start(model=tiny_model, allow_controllers=True, **flags)
    with daemon.connect() as client:
        wanted = list(script(*[do(DRAW)] * 900, on=client, **OPTIONS))
        stream = script(*[do(DRAW)] * 900, on=client, **OPTIONS)
        first = next(stream)
        os.kill(guest_of(daemon), signal.SIGSTOP)
        assert [first, *stream] == wanted
        assert "a controller's process stopped answering" in daemon.log

    flags = {"controller_timer_ms": 1, "controller_late_steps": 10000}
    daemon = daemons.start(model=tiny_model, allow_controllers=True, **flags)
    with daemon.connect() as client:
        stream = script(do(edit(0, [40])), "spin 2000", on=client)
        next(stream)
        while stream._reply.outcome is None:
            if (spawner := spawner_of(daemon)) and (guests := children_of(spawner)):
                with suppress(ProcessLookupError):
                    os.kill(max(guests), signal.SIGKILL)
        with pytest.raises(laneway.ControllerFailed, match="keeps dying"):
            stream.result()


@pytest.fixture
def hybrid_model(tmp_path):
    return tiny.copy_architecture("qwen3_5", tmp_path / "hybrid")


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        pytest.param("tiny_gguf", "llama.cpp", marks=pytest.mark.gguf),
        pytest.param("recurrent_gguf", "llama.cpp", marks=pytest.mark.gguf),
        ("hybrid_model", "native"),
    ],
)
def test_llama_cpp_and_hybrids_fork_and_backtrack_too(daemons, script, request, model, engine):
    daemon = daemons.start(
        model=request.getfixturevalue(model), engine=engine, allow_controllers=True
    )
    with daemon.connect() as client:
        lines = [*[do(DRAW)] * 3, do(edit(2, [40]), edit(0, [41])), *[do(DRAW)] * 3]
        for branch in script(*lines, prompt=[5, 6], on=client, temperature=0).result().branches:
            alone = client.generate(
                [5, 6, *branch.tokens[:-3]], max_tokens=3, temperature=0, ignore_eos=True
            )
            assert branch.tokens[-3:] == alone.result().tokens
        assert client.status().workers[0].restarts == 0
