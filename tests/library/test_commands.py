"""The library's commands, as a new user runs them, with a daemon and without one."""

import json
import os
import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime

import pytest

import laneway
from tests.support import embedders
from tests.support.daemons import children_of, clean_environment, until
from tests.support.ollama_store import OllamaStore
from tests.support.tiny import TEMPLATE, write_checkpoint
from tests.support.user import REPOSITORY

HELLO = [{"role": "user", "content": "hello"}]
HELD = {"logits": True, "ignore_eos": True, "max_tokens": 600, "seed": 1}  # it waits for its reader
long = pytest.mark.long


def test_a_model_is_pulled_used_stopped_and_removed_beside_an_unchanged_stream(user, tmp_path):
    daemon = user.serve(model=write_checkpoint(tmp_path / "first", seed=1), library=True)
    with daemon.connect() as client:
        alone, before = client.generate("he", **HELD).result().tokens, user.stored()
        stream, pid = client.generate("he", **HELD), client.status().workers[0].pid
        next(stream)
        user.run("pull", REPOSITORY, "--as", "small")
        assert client.chat(HELLO, model="small", max_tokens=3, ignore_eos=True).result().tokens
        assert client.generate("he", **HELD).result().tokens == alone  # as it names no model
        _, small = client.models()
        assert (small.name, small.kind, small.loaded, small.engine) == (
            "small",
            "chat",
            True,
            "native",
        )
        assert 0 < (datetime.now(UTC) - datetime.fromisoformat(small.used_at)).total_seconds() < 90
        assert user.json("stop", "small")["loaded"] is False
        assert (client.models()[1].loaded, len(children_of(daemon.process.pid))) == (False, 2)
        taken = sum(user.stored().values()) - sum(before.values())
        assert user.json("rm", "small")["freed_bytes"] == taken > small.size_bytes
        assert (user.stored(), list(user.hub_cache.glob("models--*"))) == (before, [])
        with pytest.raises(laneway.ModelNotFound):
            client.tokenize("", model="small")
        assert (stream.result().tokens, client.status().workers[0].pid) == (alone, pid)


@long
def test_without_a_daemon_the_commands_work_on_the_files(user, tiny_model, tiny_gguf):
    assert "The library is empty" in user.run("list")
    user.run("pull", os.path.relpath(tiny_gguf, user.folder))
    user.run("pull", tiny_model, "--as", "Small", "--weights", "q4")
    user.run("pull", embedders.FOLDER / "bert-cls")
    models = user.models()
    assert [
        (m["name"], m["kind"], m["format"], m["loaded"], m["used_at"]) for m in models.values()
    ] == [
        ("tiny", "chat", "gguf", False, None),
        ("Small", "chat", "safetensors", False, None),
        ("bert-cls", "embedding", "safetensors", False, None),
    ]
    assert models["tiny"]["size_bytes"] == tiny_gguf.stat().st_size
    packed = user.packed()
    user.run("run", "he", "--model", "small", "--max-tokens=2")
    user.run("run", "he", "--max-tokens=2")
    assert (user.packed(), user.downloaded) == (packed, [])
    assert [bool(model["used_at"]) for model in user.models().values()] == [True, True, False]
    row = next(line for line in user.run("list").splitlines() if line.startswith("Small"))
    assert {"chat", "q4", "native", "no", "ago"} <= set(row.split())
    assert str(tiny_model) in user.run("show", "small")
    assert user.run("show", "small", "--template") == TEMPLATE
    user.run("rm", "tiny", "small", "bert-cls")
    assert (user.models(), user.stored()) == ({}, {})
    assert (tiny_gguf.exists(), (tiny_model / "model.safetensors").exists()) == (True, True)


@long
def test_a_daemon_with_a_model_serves_the_library_only_if_it_is_told_to(user, tiny_model):
    user.serve(model=tiny_model)
    assert user.json("pull", REPOSITORY)["served"] is False
    assert list(user.models()) == [str(tiny_model)]
    with user.daemon.connect() as client, pytest.raises(laneway.ModelNotFound):
        client.tokenize("", model=REPOSITORY)
    assert "the daemon's settings name" in user.refused("rm", tiny_model)
    user.daemon.kill()
    user.serve(model=tiny_model, library=True)
    assert list(user.models()) == [str(tiny_model), REPOSITORY]


@long
def test_a_first_daemon_adds_the_default_model_which_goes_on_taking_any_name(user):
    daemon = user.serve(http="127.0.0.1:0")
    default = daemon.status().model
    user.run("pull", REPOSITORY)
    assert list(user.models()) == [default, REPOSITORY]
    for name, reached in (("gpt-4o", default), (None, default), ("model", REPOSITORY)):
        body = {"model": name, "messages": HELLO, "max_tokens": 1}
        assert daemon.http("/v1/chat/completions", body)[2]["model"] == reached
    user.run("rm", default, REPOSITORY)
    assert (user.models(), daemon.http("/health")[0]) == ({}, 200)
    assert daemon.http("/v1/models", anthropic_version="1")[2]["data"] == []
    assert "laneway pull" in daemon.http("/v1/chat/completions", body)[2]["error"]["message"]


@long
def test_a_request_neither_downloads_nor_opens_a_path(user, tiny_model):
    user.run("pull", REPOSITORY)
    user.run("pull", REPOSITORY, "--as", "copy")
    shutil.rmtree(user.hub_cache)
    user.downloaded.clear()
    with user.serve(library=True).connect() as client:
        for name in ("other/model", str(tiny_model)):
            with pytest.raises(laneway.ModelNotFound):
                client.tokenize("", model=name)
        with pytest.raises(laneway.Unavailable, match="has not been downloaded; pull it"):
            client.tokenize("", model="copy")
        assert (user.downloaded, "not been downloaded" in client.models()[0].problem) == ([], True)
        user.run("pull", "copy")
        assert client.tokenize("", model="copy") == client.tokenize("", model=REPOSITORY)
        assert [model.problem for model in client.models()] == ["", ""]


@long
def test_the_models_in_the_settings_are_downloaded_before_any_request(user):
    user.serve(model=[REPOSITORY, "other/model"])
    until(lambda: all(model["kind"] for model in user.models().values()))
    assert (user.downloaded.count("model.safetensors"), user.packed()) == (2, [])


@long
def test_only_laneways_own_files_that_no_model_needs_are_deleted(user, tiny_gguf):
    def download(repository, pattern):
        call = f"snapshot_download({repository!r}, allow_patterns={pattern!r})"
        call = f"import huggingface_hub as h; h.{call}"
        subprocess.run(
            [sys.executable, "-c", call], env=clean_environment(**user.variables), check=True
        )

    download("theirs/whole", "*")
    download("theirs/part", "tokenizer.json")
    user.cache_dir.mkdir()
    for name in ("notes.weights", "0123456789abcdef01234567-q8-v99.txt"):
        (user.cache_dir / name).write_text("mine")
    theirs = {path: path.read_bytes() for path in user.hub_cache.glob("*/snapshots/*/*")}
    names = sorted(path.name for path in user.cache_dir.iterdir())
    user.serve(library=True)
    for repository in ("theirs/whole", "theirs/part", REPOSITORY):
        user.run("pull", repository)
    user.run("pull", REPOSITORY, "--as", "twin")
    assert user.json("rm", REPOSITORY)["freed_bytes"] == user.json("prune")["freed_bytes"] == 0
    user.run("rm", "theirs/whole", "theirs/part", "twin")
    assert {path: path.read_bytes() for path in user.hub_cache.glob("*/snapshots/*/*")} == theirs
    assert len(list(user.hub_cache.glob("*/blobs/*"))) == len(theirs)
    assert user.json("prune")["files"] == []
    assert sorted(p.name for p in user.cache_dir.glob("*.*")) == names


@long
def test_prune_deletes_what_no_model_needs_but_not_what_another_daemon_serves(user, daemons):
    other = daemons.prepare(model=REPOSITORY, cache_dir=user.cache_dir)
    other.launch(environment=user.variables).wait_ready()
    before = user.stored()
    assert (user.json("prune")["files"], user.stored()) == ([], before)
    other.process.terminate()
    other.process.wait()
    planned = user.json("prune", "--dry-run")
    assert (planned["freed_bytes"], user.stored()) == (sum(before.values()), before)
    assert (user.json("prune")["files"], user.stored()) == (planned["files"], {})


@long
def test_a_model_with_an_open_request_is_not_removed_and_stops_when_that_ends(user):
    user.run("pull", REPOSITORY)
    with user.serve(library=True).connect() as client:
        next(stream := client.generate("he", **HELD))
        assert "is in use" in user.refused("rm", REPOSITORY)
        assert user.json("stop", REPOSITORY)["open_requests"] == 1
        assert len(stream.result().tokens) == HELD["max_tokens"]
        assert not client.models()[0].loaded


@long
def test_a_new_revision_is_served_at_once_and_the_old_ones_files_go(user, tmp_path):
    user.run("pull", REPOSITORY)
    with user.serve(library=True).connect() as client:
        old, count = client.generate("he", **HELD).result().tokens, len(user.stored())
        for seed, is_held in ((1, True), (2, False)):
            next(stream := client.generate("he", **HELD))
            if not is_held:
                stream.result()
            newer = write_checkpoint(tmp_path / str(seed), seed=seed)
            user.files["model.safetensors"] = (newer / "model.safetensors").read_bytes()
            user.run("pull", REPOSITORY)
            new = client.generate("he", **HELD).result().tokens
            assert stream.result().tokens == old != new
            old = new
    assert (len(user.stored()), len(list(user.hub_cache.glob("*/snapshots/*")))) == (count, 1)
    (main,) = user.hub_cache.glob("*/refs/main")
    assert (main.parents[1] / "snapshots" / main.read_text()).is_dir()
    user.run("rm", REPOSITORY)
    assert user.stored() == {}


@long
def test_prune_spares_the_models_of_another_library_config_file_or_hub_cache(user):
    user.run("pull", REPOSITORY)
    user.config.write_text('[models.a]\nsource = "other/model"\n[models.b]\nsource = "third/model"')
    daemon = user.serve(config=user.config)
    until(lambda: all(model["kind"] for model in user.models().values()))
    daemon.process.terminate()
    daemon.process.wait()
    user.run("prune", "--state-dir=elsewhere")
    user.run("prune", HF_HUB_CACHE=user.folder / "another")
    assert (len(list(user.hub_cache.glob("models--*"))), len(user.packed())) == (3, 1)
    user.config.unlink()
    user.run("prune")
    assert [path.name for path in user.hub_cache.glob("models--*")] == ["models--some--model"]


@long
def test_rm_keeps_a_download_to_which_another_model_is_a_link(user, tiny_gguf):
    user.files["m-Q4_0.gguf"] = tiny_gguf.read_bytes()
    user.run("pull", "some/model:Q4_0", "--as", "hub")
    (user.folder / "mine.gguf").symlink_to(user.json("show", "hub")["files"][0])
    user.run("pull", "mine.gguf")
    user.run("rm", "hub")
    assert user.models()["mine"]["problem"] == ""


@long
def test_a_download_holds_up_no_other_models_requests_and_is_tried_again(user, tiny_model):
    user.faults.refusal, user.faults.weights_gate = (404, "RepoNotFound"), threading.Event()
    with user.serve(model=[REPOSITORY, tiny_model], default_model=tiny_model).connect() as client:
        with pytest.raises(laneway.Unavailable, match="no such repository"):
            client.tokenize("", model=REPOSITORY)
        user.faults.refusal = None
        until(lambda: user.faults.starts)
        assert client.tokenize("", model="claude-haiku") == [1]
        user.faults.weights_gate.set()
        assert client.tokenize("", model=REPOSITORY) == [1]


@long
def test_a_default_model_that_did_not_load_does_not_enter_the_library(user):
    user.faults.refusal = (404, "RepoNotFound")
    assert (user.start("serve").wait(), user.models()) == (3, {})


@long
def test_packed_weights_go_by_themselves_when_their_source_or_their_format_has(user, tmp_path):
    user.run("pull", gone := write_checkpoint(tmp_path / "gone"))
    user.run("pull", edited := write_checkpoint(tmp_path / "edited"))
    (user.cache_dir / "0123456789abcdef01234567-q8-v1.weights").touch()
    (newer := user.cache_dir / "0123456789abcdef01234567-q8-v3.weights").touch()
    stale = set(user.packed()) - {newer}
    shutil.rmtree(gone)
    write_checkpoint(edited, seed=5)
    user.run("run", "he", "--model=edited", "--max-tokens=1")
    assert (len(user.packed()), newer.exists(), stale & set(user.packed())) == (2, True, set())
    assert "there is no folder" in user.models()["gone"]["problem"]


@long
def test_ollamas_models_are_offered_and_their_store_is_never_written(user, tiny_gguf):
    store = OllamaStore(user.folder / "ollama")
    store.add("tiny:1b", tiny_gguf, system="Be brief.")
    store.add("adapted", tiny_gguf, adapter=b"x")
    before = store.snapshot()
    offers = user.models()
    assert [(name, m["origin"], m["kind"]) for name, m in offers.items()] == [
        ("ollama:adapted", "ollama", None),
        ("ollama:tiny:1b", "ollama", "chat"),
    ]
    assert all(word in user.run("list") for word in ("Ollama has", "ollama:tiny:1b", "ADAPTER"))
    user.run("pull", "ollama:tiny:1b")
    assert list(user.models()) == ["tiny:1b", "ollama:adapted"]
    assert user.json("show", "ollama:tiny:1b")["system"] == "Be brief."
    user.run("rm", "tiny:1b")
    user.run("prune")
    assert (store.snapshot(), user.stored()) == (before, {})


@long
def test_a_source_finds_a_free_name_and_a_name_like_a_path_is_refused(user, tmp_path):
    user.serve(library=True)
    (tmp_path / "b").mkdir()
    user.run("pull", write_checkpoint(tmp_path / "model"))
    for folder, name in (("b/model", "model-2"), (".hidden", "hidden")):
        assert user.json("pull", write_checkpoint(tmp_path / folder))["name"] == name
    user.run("pull", "hidden", "--as", "my model")
    user.run("pull", "my model")
    user.run("rm", "model-2", "hidden", "my model")
    for name in ("/etc/model", " a", "a\x1b[2J", ":latest"):
        assert "cannot be a model's name" in user.refused("pull", REPOSITORY, "--as", name)
    user.run("pull", REPOSITORY, "--as", "MODEL:latest")  # which replaces it
    assert [(name, m["source"]) for name, m in user.models().items()] == [
        ("model", "hf.co/some/model")
    ]
    assert "no one model is called 'other'" in user.refused("rm", "other")


@long
@pytest.mark.parametrize("content", ["{", '{"version": 2, "models": 7}'])
def test_a_library_that_cannot_be_read_is_named_and_left_as_it_is(user, tiny_model, content):
    user.daemon.state_dir.mkdir()
    (path := user.daemon.state_dir / "library.json").write_text(content)
    assert str(path) in user.refused("list")
    user.serve(model=tiny_model)
    user.run("run", "he", "--max-tokens=1", f"--model={REPOSITORY}")
    assert str(path) in user.refused("pull", REPOSITORY, "--as", "mine")
    assert str(path) in user.refused("prune")
    assert path.read_text() == content


@long
def test_a_library_of_version_1_opens(user, tiny_model):
    own = {"source": str(tiny_model), "weights": "q4", "system": "Hi", "aliases": ["b"]}
    user.daemon.state_dir.mkdir()
    for name, content in (
        ("library", {"models": {"a": own}}),
        ("last-use", {"used_s": {"a": 1e9}}),
    ):
        (user.daemon.state_dir / f"{name}.json").write_text(json.dumps({"version": 1} | content))
    shown = user.json("show", "b")
    assert (shown["quantisation"], shown["system"], shown["used_at"][:4]) == ("q4", "Hi", "2001")
