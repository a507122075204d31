"""GGUF files on the native engine, and the choice of engine, through a real daemon."""

import subprocess

import numpy as np
import pytest

import laneway
from tests.support.daemons import ANY_PORT, LANEWAY, children_of, clean_environment
from tests.support.hub import serve_hub
from tests.support.mixed_gguf import write_mixed_llama

WITH_LOGITS = {"max_tokens": 40, "seed": 1, "temperature": 1, "ignore_eos": True, "logits": True}


def logits_of(deltas):
    return np.concatenate([delta.logits for delta in deltas if delta.tokens])


def run(*arguments, **variables):
    environment = clean_environment(**variables)
    return subprocess.run([LANEWAY, *arguments], env=environment, capture_output=True, text=True)


def test_every_type_gives_the_same_logits_alone_in_a_batch_from_the_cache_and_after_a_kill(
    daemons, tmp_path
):
    daemon = daemons.start(model=write_mixed_llama(tmp_path / "mixed.gguf"), kv_tokens=40_000)
    prompt, others = list(range(10, 140)), [[7 + n] * (20 + 50 * n) for n in range(3)]
    with daemon.connect() as client:
        alone = logits_of(client.generate(prompt, **WITH_LOGITS))
        assert (alone.shape, np.isfinite(alone).all(), alone.std() > 0.1) == ((40, 301), True, True)

        cached = client.generate(prompt, **WITH_LOGITS)
        assert logits_of(cached).tobytes() == alone.tobytes()
        assert cached.result().usage.cached_tokens == len(prompt) - 1

        killed = client.generate(prompt, **WITH_LOGITS)
        first = next(killed)  # it then waits for its reader, a few tokens ahead
        daemon.signal_worker()
        assert logits_of([first, *killed]).tobytes() == alone.tobytes()

        daemon.signal_worker()  # which empties the cache
        streams = [client.generate(each, **WITH_LOGITS) for each in (*others, prompt)]
        in_step = list(zip(*streams, strict=False))
        assert logits_of(deltas[-1] for deltas in in_step).tobytes() == alone.tobytes()
        status = client.status()
    (model,) = status.models
    assert (model.engine, model.reproducible, model.context) == ("native", True, 40_000)
    assert (status.workers[0].restarts, status.confined) == (2, True)


@pytest.mark.long
def test_the_status_and_the_log_say_which_engine_and_why(daemons, tiny_gguf, tiny_model):
    daemon = daemons.start(model=[tiny_gguf, tiny_model], http=ANY_PORT)
    assert [bool(model.engine_reason) for model in daemon.status().models] == [False, True]
    with daemon.connect() as client:
        client.tokenize("", model=str(tiny_gguf))
    assert "on the native engine because that engine can run this GGUF" in daemon.log
    shown = run("status", f"--socket={daemon.socket}").stdout
    assert "on the native engine (that engine can run this GGUF)" in " ".join(shown.split())
    listed = daemon.http("/api/tags")[2]["models"]
    assert [model["details"]["format"] for model in listed] == ["gguf", "safetensors"]


@pytest.mark.gguf
def test_auto_falls_back_to_llama_cpp_and_leaves_no_process_that_it_spawned_ahead(
    daemons, recurrent_gguf
):
    daemon = daemons.start(model=recurrent_gguf, workers=2, threads=1)
    with daemon.connect() as client:
        assert client.generate("hello", max_tokens=2, ignore_eos=True).result().tokens
        status = client.status()
    (model,) = status.models
    assert (model.engine, "mamba" in model.engine_reason) == ("llama.cpp", True)
    assert f"on the llama.cpp engine because {model.engine_reason}" in daemon.log
    assert (status.confined, [worker.restarts for worker in status.workers]) == (True, [0, 0])
    assert len(children_of(daemon.process.pid)) == 3


@pytest.mark.gguf
def test_run_takes_the_running_daemon_only_if_it_has_the_engine_that_is_asked_for(
    daemons, tiny_gguf, tiny_model, cache_dir
):
    daemon = daemons.start(model=[tiny_gguf, tiny_model])
    line = ["run", "hello", "--max-tokens=2", f"--socket={daemon.socket}"]
    same = run(*line, "--engine=native", LANEWAY_CACHE_DIR=cache_dir)
    other = run(*line, LANEWAY_ENGINE="llama.cpp", LANEWAY_CACHE_DIR=cache_dir)
    assert (same.returncode, other.returncode, daemon.status().totals.requests) == (0, 0, 1)
    assert ("private" in same.stderr, "on another engine" in other.stderr) == (False, True)


@pytest.mark.long
def test_run_shows_the_progress_of_packing_and_passes_on_its_engine(
    tiny_gguf, recurrent_gguf, tmp_path
):
    variables = {"LANEWAY_SOCKET": tmp_path / "none", "LANEWAY_CACHE_DIR": tmp_path}
    first = run("run", "hello", "--max-tokens=2", f"--model={tiny_gguf}", **variables)
    assert (first.returncode, "Packing the GGUF" in first.stderr) == (0, True)
    refused = run("run", "hello", "--engine=native", f"--model={recurrent_gguf}", **variables)
    assert (refused.returncode, "--engine auto would" in refused.stderr) == (1, True)


@pytest.mark.long
def test_a_split_quant_from_the_hub_is_pulled_and_then_served_offline_like_the_whole_file(
    daemons, ggufs, tiny_gguf, cache_dir, tmp_path
):
    ggufs.write_llama(tiny_gguf.parent, tmp_path / "m-F16.gguf", split_max_tensors=8)
    name = "ollama/model:F16"  # the owner is no reason to look in an Ollama store
    with serve_hub({path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}) as (url, _):
        hub = {"HF_ENDPOINT": url, "HF_HUB_CACHE": tmp_path, "HF_HOME": tmp_path}
        pulled = run("pull", name, f"--cache-dir={cache_dir}", **hub)
    assert (pulled.stdout.endswith(".weights\n"), "native engine" in pulled.stderr) == (True, True)
    daemon = daemons.prepare(model=[name, tiny_gguf]).launch(environment=hub).wait_ready()
    with daemon.connect() as client:
        assert client.score("hello", model=name) == client.score("hello", model=str(tiny_gguf))


@pytest.mark.long
def test_a_bad_file_gets_its_cause_while_another_model_serves(daemons, tiny_gguf, tmp_path):
    data = tiny_gguf.read_bytes()
    files = {"cut": data[:-5000], "header": data[:600], "page": b"<html>"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    daemon = daemons.start(model=[tiny_gguf, *(tmp_path / name for name in files)])
    with daemon.connect() as client:
        next(stream := client.generate("hello", model=str(tiny_gguf), **WITH_LOGITS))
        for name in files:
            with pytest.raises(laneway.Unavailable, match=f"{name} is (cut|damaged|not a GGUF)"):
                client.tokenize("", model=str(tmp_path / name))
        assert len(stream.result().tokens) == 40
