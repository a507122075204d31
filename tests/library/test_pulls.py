"""A pull ends in one good copy or a clear refusal, whatever the hub, the disk or a kill does."""

import json
import os
import random
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from laneway_abi.sources import HubName, parse_hub_name
from tests.support.daemons import children_of, is_running, until
from tests.support.hub import files_of
from tests.support.tiny import write_checkpoint
from tests.support.user import REPOSITORY, new_user

long = pytest.mark.long


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("org/repo", ("org/repo", "")),
        ("org/repo:latest", ("org/repo", "")),
        ("hf.co/org/repo:Q4_K_M", ("org/repo", "Q4_K_M")),
        ("HuggingFace.co/org/repo", ("org/repo", "")),
        ("https://huggingface.co/org/repo/tree/main", ("org/repo", "")),
        ("https://hf.co/org/repo/resolve/main/q/m.gguf?download=true", ("org/repo", "q/m.gguf")),
        *((text, None) for text in ("a/b/c", "./a", "/a", "~/a", "a/../b", "a/m.GGUF", "a/", "")),
        *((text, None) for text in ("ollama:a", "https://example.com/a/b", "hf.co/../b", "a/b\n")),
    ],
)
def test_a_name_on_the_hub_is_known_by_its_form(text, name):
    assert parse_hub_name(text) == (name and HubName(*name))


def partial_bytes(user):
    return sum(size for name, size in user.stored().items() if name.endswith(".incomplete"))


def assert_one_good_copy(user):
    (snapshot,) = user.hub_cache.glob("*/snapshots/*")
    assert files_of(snapshot) == user.files
    assert (len(user.stored()), list(user.models())) == (len(user.files) + 1, [REPOSITORY])
    packed = user.packed()[0].stat()
    user.run("run", "he", "--max-tokens=1")
    assert user.packed()[0].stat().st_mtime_ns == packed.st_mtime_ns


@long
@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_killed_download_goes_on_from_where_it_was(user, ignores_ranges):
    user.faults.weights_gate, user.faults.ignores_ranges = threading.Event(), ignores_ranges
    half = len(user.files["model.safetensors"]) // 2
    with user.start("pull", REPOSITORY) as pull:
        until(lambda: partial_bytes(user) == half)
        (daemon,) = children_of(pull.pid)
        pull.kill()
    until(lambda: not is_running(daemon))
    assert user.models() == {}
    user.faults.weights_gate.set()
    user.run("pull", REPOSITORY)
    assert user.faults.starts == [0, 0 if ignores_ranges else half]
    assert_one_good_copy(user)


@long
def test_prune_spares_a_running_download_and_takes_an_abandoned_one(user):
    user.faults.weights_gate, half = threading.Event(), len(user.files["model.safetensors"]) // 2
    with user.start("pull", REPOSITORY) as pull:
        until(lambda: partial_bytes(user) == half)
        (daemon,) = children_of(pull.pid)
        (packer,) = children_of(daemon)
        assert os.getpriority(os.PRIO_PROCESS, packer) == 19
        assert user.json("prune")["files"] == []
        pull.send_signal(signal.SIGINT)
    assert (is_running(packer), partial_bytes(user)) == (False, half)
    user.run("prune")
    assert list(user.hub_cache.glob("models--*")) == []


@long
@pytest.mark.parametrize("with_daemon", [False, True])
def test_pulls_of_one_model_at_once_download_it_once(user, with_daemon):
    user.faults.weights_gate = threading.Event()
    if with_daemon:
        user.serve(library=True)
    pulls = [user.start("pull", REPOSITORY) for _ in range(3)]
    for pull in pulls:
        assert pull.stderr.readline().startswith("Downloading")
    user.faults.weights_gate.set()
    assert [(pull.communicate()[0].count("is ready"), pull.returncode) for pull in pulls] == [
        (1, 0)
    ] * 3
    assert sorted(user.downloaded) == sorted(user.files)
    assert_one_good_copy(user)


@long
def test_kills_at_random_points_of_a_pull_end_in_one_good_copy(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", vocab_size=65536)
    chance = random.Random(17)
    with new_user(tmp_path, checkpoint) as user:
        began_s = time.monotonic()
        user.run("pull", REPOSITORY)
        whole_s = time.monotonic() - began_s
        for _ in range(3):
            user.run("rm", REPOSITORY)
            assert user.stored() == {}
            for _ in range(4):
                with user.start("pull", REPOSITORY) as pull:
                    time.sleep(chance.uniform(0.4, 1) * whole_s)
                    daemons = list(children_of(pull.pid))
                    family = [pull.pid, *daemons, *(p for d in daemons for p in children_of(d))]
                    with suppress(ProcessLookupError):
                        os.kill(chance.choice(family), signal.SIGKILL)
                    pull.communicate()
            user.run("pull", REPOSITORY)
            assert_one_good_copy(user)


@long
@pytest.mark.parametrize(("fault", "restarts"), [("cuts", 1), ("damages", 3)])
def test_a_download_that_breaks_off_or_is_damaged_is_tried_again(user, fault, restarts):
    setattr(user.faults, fault, 2)
    user.run("pull", REPOSITORY)
    assert (len(user.faults.starts), user.faults.starts.count(0)) == (3, restarts)
    assert_one_good_copy(user)


@long
def test_a_download_that_keeps_breaking_off_says_how_far_it_came(user):
    user.faults.cuts, half = 99, len(user.files["model.safetensors"]) // 2
    assert f"stopped at {half:,} of" in user.refused("pull", REPOSITORY)
    assert (partial_bytes(user), user.models()) == (half, {})


@long
def test_a_model_that_the_disk_cannot_hold_is_refused_before_its_download(user):
    user.faults.claimed_size = 10**15
    assert "MB free; `laneway prune`" in user.refused("pull", REPOSITORY)
    assert (user.faults.starts, user.stored(), user.models()) == ([], {}, {})


@long
@pytest.mark.parametrize("stage", ["download", "packing"])
def test_a_disk_that_fills_up_leaves_nothing_half_made(user, stage):
    """The file that is being written is a link to /dev/full, which no check beforehand sees."""
    user.run("pull", REPOSITORY)
    weights = max(user.hub_cache.glob("*/blobs/*"), key=lambda path: path.stat().st_size)
    user.run("rm", REPOSITORY)
    in_hub = weights.with_name(f"{weights.name}.laneway.incomplete")
    doomed = in_hub if stage == "download" else user.cache_dir / "partial"
    user.faults.weights_gate = threading.Event()
    if stage == "download":
        doomed.parent.mkdir(parents=True)
        doomed.symlink_to("/dev/full")
    with user.start("pull", REPOSITORY) as pull:
        if stage == "packing":
            until(lambda: partial_bytes(user))
            doomed.symlink_to("/dev/full")
        user.faults.weights_gate.set()
        assert "cannot write" in pull.communicate()[1]
    assert (os.path.lexists(doomed), user.packed(), user.models()) == (False, [], {})
    assert Path("/dev/full").is_char_device()
    user.run("pull", REPOSITORY)
    assert_one_good_copy(user)


@long
def test_a_model_too_large_for_memory_is_told_what_would_fit_before_its_download(user):
    config = json.loads(user.files["config.json"]) | {"vocab_size": 8_000_000}
    user.files["config.json"] = json.dumps(config).encode()
    user.serve(library=True, memory=1600)
    message = user.refused("pull", REPOSITORY, "--weights=bf16")
    assert "too large for memory" in message
    assert "--weights q8 would fit" in message
    assert (user.faults.starts, user.stored()) == ([], {})


@long
def test_a_gguf_too_large_for_memory_is_told_which_quant_would_fit(user):
    header = b"GGUF llama.block_count"
    user.files.clear()
    user.files |= {"m-Q8_0.gguf": header.ljust(1_800_000), "m-Q4_0.gguf": header.ljust(900_000)}
    user.serve(library=True, memory=211)  # which leaves 1.3 MB beside its processes
    assert "some/model:m-Q4_0.gguf would fit" in user.refused("pull", "some/model:Q8_0")
    assert user.stored() == {}


@long
@pytest.mark.parametrize(
    ("refusal", "name", "words"),
    [
        ((401, "GatedRepo"), REPOSITORY, ("is gated", "/some/model", "hf auth login")),
        ((401, ""), REPOSITORY, ("no such repository", "spelling", "HF_TOKEN")),
        ((404, "RepoNotFound"), "llama3:8b", ("no such repository", "ollama:NAME")),
    ],
)
def test_the_hubs_refusal_says_what_to_do(user, refusal, name, words):
    user.faults.refusal = refusal
    message = user.refused("pull", name)
    assert ([word for word in words if word not in message], message.count("\n")) == ([], 1)


@long
def test_a_pull_takes_the_callers_token_to_a_daemon_that_has_none(user):
    user.faults.refusal, user.faults.token = (401, "GatedRepo"), "hf_secret"
    daemon = user.serve(library=True)
    user.run("pull", REPOSITORY, HF_TOKEN="hf_secret")
    assert "hf_secret" not in daemon.log + (daemon.state_dir / "library.json").read_text()
    assert "is gated" in user.refused("pull", "other/model")


@long
@pytest.mark.parametrize(
    ("asked", "offered", "chosen"),
    [
        ("hf.co/some/model:q8_0", ["Q4_K_M", "Q8_0"], "Q8_0"),
        ("some/model", ["Q2_K", "Q4_K_M", "Q8_0"], "Q4_K_M"),
        ("hf.co/some/model:latest", ["Q2_K", "Q8_0"], "Q8_0"),
        ("some/model", ["F16"], "F16"),
    ],
)
def test_a_repository_of_gguf_files_needs_no_quant(user, tiny_gguf, asked, offered, chosen):
    user.files.clear()
    user.files |= {f"m-{quant}.gguf": tiny_gguf.read_bytes() for quant in offered}
    name = user.json("pull", asked)["name"]
    assert user.downloaded == [f"m-{chosen}.gguf"]
    user.run("run", "he", "--max-tokens=1", f"--model={name}", HF_HUB_OFFLINE=1)
    user.run("rm", asked)
    assert user.stored() == {}


@long
def test_a_model_in_the_extra_cache_is_neither_downloaded_nor_deleted(user):
    user.run("pull", REPOSITORY)
    extra = user.hub_cache.rename(user.folder / "extra")
    user.variables["LANEWAY_EXTRA_HUB_CACHE"], before = extra, files_of(extra)
    user.downloaded.clear()
    user.run("pull", REPOSITORY)
    user.run("rm", REPOSITORY)
    assert (user.downloaded, files_of(extra), user.stored()) == ([], before, {})


@long
def test_an_update_that_breaks_off_goes_on_from_where_it_was(user, tmp_path):
    user.run("pull", REPOSITORY)
    user.files |= files_of(write_checkpoint(tmp_path / "newer", seed=1))
    user.faults.cuts, half = 99, len(user.files["model.safetensors"]) // 2
    user.refused("pull", REPOSITORY)
    user.faults.cuts = 0
    user.run("pull", REPOSITORY)
    assert user.faults.starts[-1] == half
    assert_one_good_copy(user)
