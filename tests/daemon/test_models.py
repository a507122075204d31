"""Several models in one daemon."""

import json
import os
import subprocess

import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import (
    ANY_PORT,
    ENDLESS,
    LANEWAY,
    REAL_MODEL,
    children_of,
    clean_environment,
    is_running,
    until,
)
from tests.support.hub import serve_hub

SAMPLED = {"max_tokens": 60, "temperature": 1.0, "seed": 3, "ignore_eos": True}
HELD = SAMPLED | {"logits": True}  # it stays open until it is read


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return [str(tiny.copy_architecture(name, folder / name)) for name in tiny.ARCHITECTURE_NAMES]


def states(client):
    return [model.state for model in client.status().models]


@pytest.mark.long
def test_each_model_loads_on_first_use_and_only_listed_ones_can(daemons, names):
    daemon = daemons.start(model=names[:2], http=ANY_PORT)
    with daemon.connect() as client:
        assert (states(client), children_of(daemon.process.pid)) == (["unloaded"] * 2, {})
        for unlisted in (None, names[2], names[1] + "/", REAL_MODEL):
            with pytest.raises(laneway.ModelNotFound, match="name one of them"):
                client.generate("hello", model=unlisted).result()
            assert daemon.http("/v1/completions", {"model": unlisted, "prompt": "a"})[0] == 404
        assert children_of(daemon.process.pid) == {}

        reply = daemon.http("/v1/completions", {"model": names[1], "prompt": "hello", **SAMPLED})[2]
        assert states(client) == ["unloaded", "ready"]
        assert reply["model"] == names[1]
        assert (
            reply["choices"][0]["text"]
            == client.generate("hello", model=names[1], **SAMPLED).result().text
        )
    assert [model["id"] for model in daemon.http("/v1/models")[2]["data"]] == names[:2]
    assert f'laneway_model_loaded{{model="{names[1]}"}} 1' in daemon.http("/metrics")[2]
    run = subprocess.run(
        [LANEWAY, "run", "hello", "--max-tokens=1", f"--socket={daemon.socket}"],
        env=clean_environment(),
        capture_output=True,
    )
    assert (run.returncode, run.stderr, daemon.status().models[0].state) == (0, b"", "ready")


@pytest.mark.parametrize("kv", ["f32", "f16", "q16", "q8"])
@pytest.mark.long
def test_every_architecture_gives_the_same_reply_alone_and_in_a_crowd_with_a_kill(
    daemons, names, kv
):
    daemon = daemons.start(model=names, kv=kv, lanes=2, kv_tokens=256)
    asks = [(name, [9] * 50 + [10 + n] * 9) for name in names for n in range(3)]
    with daemon.connect() as client:
        alone = [
            client.generate(prompt, model=name, **SAMPLED).result().tokens for name, prompt in asks
        ]
        streams = [client.generate(prompt, model=name, **HELD) for name, prompt in asks]
        for stream in streams:
            next(stream)
        daemon.signal_worker(index=len(kv))
        assert [stream.result().tokens for stream in streams] == alone
    assert len({tuple(reply) for reply in alone[::3]}) == len(names)


def test_an_idle_model_unloads_but_never_under_a_stream(daemons, names):
    with daemons.start(model=names[:2], unload_after=0.2).connect() as client:
        held = client.generate("hello", model=names[0], **HELD)
        next(held)
        before = client.generate("hello", model=names[1], **SAMPLED).result()
        until(lambda: states(client) == ["ready", "unloaded"])
        until(lambda: not is_running(before.resources.after.pid))
        assert client.generate("hello", model=names[1], **SAMPLED).result().tokens == before.tokens
        result = held.result()
        assert (len(result.tokens), result.resources.before.pid) == (60, result.resources.after.pid)
        until(lambda: states(client) == ["unloaded"] * 2)
        assert client.status().ready


def test_when_memory_is_short_the_longest_idle_model_makes_way(daemons, names):
    a, b, c = names[:3]
    with daemons.start(model=[a, b, c], memory=500, lanes=2).connect() as client:
        for name in (a, b, a, c):
            client.tokenize("", model=name)
        assert states(client) == ["ready", "unloaded", "ready"]
        streams = [client.generate("hello", model=name, **HELD) for name in (a, c)]
        for stream in streams:
            next(stream)
        with pytest.raises(laneway.Overloaded, match="in use hold the memory"):
            client.tokenize("", model=b)
        assert len(streams[1].result().tokens) == 60
        client.tokenize("", model=b)
        assert states(client) == ["ready", "ready", "unloaded"]
        assert len(streams[0].result().tokens) == 60


def test_a_chat_takes_the_cores_from_background_work_on_another_model(daemons, names, tmp_path):
    trace, agents_model = tmp_path / "trace.json", names[0]
    daemon = daemons.start(model=[REAL_MODEL, agents_model], trace=trace, lanes=2)
    with daemon.connect() as client:
        client.tokenize("", model=REAL_MODEL)
        agents = [
            client.generate([n], model=agents_model, priority="background", **ENDLESS)
            for n in range(60)
        ]
        next(agents[0])
        client.generate("Hello", model=REAL_MODEL, priority="interactive", **SAMPLED).result()
        assert client.status().queued
        for agent in agents[4:]:
            agent.cancel()
        assert [len(agent.result().tokens) for agent in agents[:4]] == [1023] * 4
    daemon.process.terminate()
    daemon.process.wait()
    steps = [
        event for event in json.loads(trace.read_text()) if event["name"] in ("decode", "prefill")
    ]
    chat, others = ([step["ts"] for step in steps if step["pid"] == pid] for pid in (1, 2))
    assert len({at for at in others if chat[0] < at < chat[-1]}) <= 1
    assert min(others) < chat[0] < chat[-1] < max(others)


@pytest.mark.long
def test_a_model_that_cannot_load_says_why_while_the_others_serve(daemons, names, tmp_path):
    def broken(name, **changes):
        folder = tiny.write_checkpoint(tmp_path / name)
        tiny.write_json(folder / "config.json", tiny.config(**changes))
        return str(folder)

    causes = {
        broken("novel", model_type="novel"): "architecture 'novel' is not supported",
        broken("gptq", quantization_config={"quant_method": "gptq"}): "already quantised .GPTQ",
        broken("awq", quantization_config={"quant_method": "awq"}): "already quantised .AWQ",
        broken(
            "huge", hidden_size=2**20, intermediate_size=2**22, head_dim=64
        ): "too large for memory",
        broken("cut"): "model.safetensors is damaged",
    }
    os.truncate(tmp_path / "cut/model.safetensors", 5000)
    with daemons.start(model=[*causes, names[0]]).connect() as client:
        stream = client.generate("hello", model=names[0], **HELD)
        next(stream)
        for name, cause in causes.items():
            with pytest.raises(laneway.Unavailable, match=cause):
                client.generate("hello", model=name).result()
        assert len(stream.result().tokens) == 60
        assert (states(client), client.status().ready) == (["failed"] * 5 + ["ready"], True)
        mended = tiny.write_checkpoint(tmp_path / "cut")
        assert client.tokenize("", model=str(mended)) == [1]


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_downloaded(daemons, tmp_path):
    files = {
        "config.json": json.dumps(tiny.config(vocab_size=10**6)).encode(),
        "model.safetensors": b"x",
    }
    with serve_hub(files) as (url, downloaded):
        hub = {"HF_ENDPOINT": url, "HF_HUB_CACHE": tmp_path, "HF_HOME": tmp_path}
        daemon = daemons.prepare(model="some/model", memory=50).launch(environment=hub)
        assert daemon.process.wait() == 3
    assert (
        "its weights take 104 MB and its processes 210 MB, and the daemon may use 50" in daemon.log
    )
    assert downloaded == ["config.json"]


def test_a_kv_type_of_llama_cpp_is_refused_for_a_native_model(daemons, names):
    daemon = daemons.prepare(model=names[0], kv="Q4_0").launch()
    assert daemon.process.wait() == 3
    assert "--kv q4_0 is for GGUF models" in daemon.log
