"""The disk cache of a real daemon, through restarts, kills and damage."""

import os
import random
import re
import resource
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import laneway
from tests.support.daemons import ANY_PORT, LANEWAY, clean_environment, until
from tests.support.disk_cache import (
    DAMAGES,
    bytes_on_disk,
    files_of,
    folder_of,
    restart,
    stop,
    wait_for_files,
    warnings_of,
)

SAMPLED = {"seed": 3, "temperature": 1.0, "max_tokens": 12, "ignore_eos": True}
long = pytest.mark.long


def words(count, seed=0):
    return random.Random(seed).choices(range(3, 250), k=count)


def text(count, seed):
    return "".join(random.Random(seed).choices("bcdo", k=count))


def ask(daemon, prompt, **options):
    """The usage, and the logits as bytes."""
    with daemon.connect() as client:
        stream = client.generate(prompt, **SAMPLED | options, logits=True)
        rows = np.vstack([delta.logits for delta in stream if delta.tokens])
        return stream.result().usage, rows.tobytes()


def prune(daemon, *flags):
    places = [f"--cache-dir={daemon.flags['cache_dir']}", f"--state-dir={daemon.state_dir}"]
    command = [LANEWAY, "prune", "--prompts", *flags, *places]
    environment = clean_environment(LANEWAY_SOCKET=daemon.socket)
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize(
    ("kind", "kv", "kept"),
    [
        ("dense", "q16", 992),
        pytest.param("dense", "f16", 992, marks=long),
        ("hybrid", "q16", 999),
        pytest.param("windows", "q16", 999, marks=long),
        pytest.param("dense", "q8", 992, marks=long),
        pytest.param("windows", "q8", 999, marks=long),
    ],
)
def test_a_prompt_outlasts_the_daemon_with_its_logits_bit_for_bit(daemons, models, kind, kv, kept):
    daemon, prompt = daemons.start(model=models[kind], kv=kv, http=ANY_PORT), words(1000)
    cold, wanted = ask(daemon, prompt)
    usage, logits = ask(restart(daemon), prompt)
    assert (cold.cached_tokens, usage.cached_tokens, usage.disk_cached_tokens) == (0, kept, kept)
    assert logits == wanted
    usage, logits = ask(daemon, prompt)
    assert (usage.cached_tokens, usage.disk_cached_tokens, logits) == (999, 0, wanted)

    status, metrics = daemon.status(), daemon.http("/metrics")[2]
    assert (status.totals.disk_cache_hits, status.totals.disk_cached_tokens) == (1, kept)
    assert f"laneway_disk_cached_tokens_total {kept}.0" in metrics
    assert 0 < bytes_on_disk(daemon) <= status.disk_cache_bytes
    assert (status.confined, warnings_of(daemon)) == (True, [])
    paths = folder_of(daemon), *files_of(daemon)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


@long
def test_shared_prefixes_are_stored_and_read_once_and_one_offs_not_at_all(daemons):
    daemon, opening = daemons.start(), words(640)
    ask(daemon, words(200, 1))
    ask(daemon, words(2000, 2), priority="background")
    assert files_of(restart(daemon)) == []
    for seed in (3, 4):  # the second shows that the opening is no one-off
        ask(daemon, opening + words(320, seed), priority="background")
    assert len(files_of(restart(daemon))) == 20
    prompts = [opening + words(320, seed) for seed in (5, 6, 7)]
    wanted = [ask(daemon, prompt)[1] for prompt in prompts]
    assert len(files_of(restart(daemon))) == 20 + 3 * 10
    with daemon.connect() as client:
        for stream in [client.generate(prompt, max_tokens=1) for prompt in prompts]:
            assert stream.result().usage.cached_tokens == 928
    assert daemon.status().totals.disk_cached_tokens == 640 + 3 * 288
    assert [ask(daemon, prompt)[1] for prompt in prompts] == wanted


def test_another_key_gets_no_hit(daemons, tmp_path):
    def details(key):
        body = {"prompt": words(1000), "max_tokens": 1}
        return daemon.http("/v1/completions", body, x_api_key=key)[2]["usage"][
            "prompt_tokens_details"
        ]

    (tmp_path / "keys").write_text("first\nsecond\n")
    daemon = daemons.start(http=ANY_PORT, api_key_file=tmp_path / "keys")
    details("first")
    restart(daemon)
    assert details("second") == {"cached_tokens": 0}
    assert details("first") == {"cached_tokens": 992, "disk_cached_tokens": 992}


@long
@pytest.mark.parametrize(
    "change", [{"kv": "f32"}, {"weights": "bf16"}, {"kernels": "portable"}], ids=str
)
def test_another_fingerprint_gets_no_hit(daemons, change):
    ask(daemon := daemons.start(), words(500))
    assert ask(restart(daemon, **change), words(500))[0].cached_tokens == 0
    assert warnings_of(daemon) == []


@pytest.mark.parametrize("kind", ["dense", pytest.param("hybrid", marks=long)])
def test_a_damaged_file_costs_only_computing_and_one_line_and_is_written_again(
    daemons, models, kind
):
    daemon, prompt, rng = daemons.start(model=models[kind]), words(1000), random.Random(0)
    wanted = ask(daemon, prompt)[1]
    for count, (name, damage) in enumerate(DAMAGES.items(), 1):
        files = wait_for_files(daemon, 31 + (kind == "hybrid"))
        damage(files[10], files[11], rng)
        daemon.signal_worker()
        until(lambda count=count: daemon.status().workers[0].restarts == count)
        usage, logits = ask(daemon, prompt)
        assert (usage.disk_cached_tokens, logits) == (320 * (kind == "dense"), wanted), name
        assert daemon.log.count("the disk cache cannot read") == count
    assert ask(restart(daemon), prompt)[0].disk_cached_tokens >= 992


@long
def test_strange_files_are_cleared_away_at_the_start_and_a_deleted_folder_comes_back(daemons):
    wanted = ask(daemon := daemons.start(), words(1000))[1]
    stop(daemon)
    (files := files_of(daemon))[20].unlink()
    os.mkfifo(files[20])
    for name in ("notes.txt", "00.part"):
        (folder_of(daemon) / name).write_text("x")
    daemon.launch().wait_ready()
    assert sorted(folder_of(daemon).iterdir()) == sorted(files[:20])
    assert len(warnings_of(daemon)) == 1
    shutil.rmtree(folder_of(daemon))
    assert ask(daemon, words(1000))[1] == wanted
    assert ask(restart(daemon), words(1000))[0].disk_cached_tokens == 992


@long
def test_a_disk_that_takes_nothing_costs_one_line_and_leaves_no_file(daemons):
    daemon = daemons.start()
    limit = (1000, resource.RLIM_INFINITY)
    resource.prlimit(daemon.status().workers[0].pid, resource.RLIMIT_FSIZE, limit)
    wanted = [ask(daemon, words(500, seed))[1] for seed in range(3)]
    restart(daemon)
    assert (len(warnings_of(daemon)), list(folder_of(daemon).iterdir())) == (1, [])
    assert [ask(daemon, words(500, seed))[1] for seed in range(3)] == wanted


@long
def test_nothing_is_saved_that_was_computed_from_overwritten_weights(daemons, tmp_path):
    daemon, prompt = daemons.start(), words(600)
    wanted = ask(restart(daemon, disk_cache=0), prompt)[1]
    (packed,) = (tmp_path / "cache").glob("*.weights")
    with restart(daemon, disk_cache=1).connect() as client:
        worker = daemon.signal_worker(signal.SIGSTOP)
        stream = client.generate(prompt, **SAMPLED)
        until(lambda: daemon.status().lanes)
        with packed.open("r+b") as file:
            file.seek(packed.stat().st_size // 4)
            file.write(bytes(packed.stat().st_size // 2))
        os.kill(worker, signal.SIGCONT)
        with pytest.raises(laneway.WorkerFailed, match="overwritten"):
            stream.result()
    assert files_of(restart(daemon)) == []
    assert ask(daemon, prompt)[1] == wanted


@long
def test_a_second_daemon_leaves_the_folder_to_the_first(daemons):
    first, second = daemons.start(), daemons.start()
    assert ask(second, words(500))[1] == ask(first, words(500))[1]
    (line,) = warnings_of(second)
    assert "another daemon is using it" in line
    assert second.status().disk_cache_limit_bytes == 0


@long
def test_the_bound_holds_and_a_chats_prompt_outlasts_newer_ones(daemons):
    ask(daemon := daemons.start(), words(1000), priority="interactive")
    limit = int(restart(daemon).status().disk_cache_bytes * 2.5)
    restart(daemon, disk_cache=limit / 1e9)
    for seed in range(1, 6):
        ask(daemon, words(1000 * seed, seed))
        assert bytes_on_disk(daemon) <= limit
    assert ask(restart(daemon), words(1000))[0].disk_cached_tokens == 992
    assert 1000 < ask(daemon, words(5000, 5))[0].disk_cached_tokens < 1500
    assert bytes_on_disk(restart(daemon, disk_cache=limit / 5e9)) <= limit / 5
    assert 400 < ask(daemon, words(1000))[0].disk_cached_tokens < 500


@pytest.mark.parametrize("kind", ["dense", pytest.param("hybrid", marks=long)])
def test_a_long_stream_resumes_from_disk_after_its_worker_and_its_daemon_die(daemons, models, kind):
    daemon, options = daemons.start(model=models[kind]), SAMPLED | {"max_tokens": 60}
    with daemon.connect() as client:
        stream = client.generate(words(3000), **options, logits=True)  # it waits for its reader
        deltas = [next(stream)]
        wait_for_files(daemon, 90)
        until(lambda: kind == "dense" or any("state2999" in it.name for it in files_of(daemon)))
        before = daemon.status().totals.computed_tokens
        daemon.signal_worker()
        deltas += [next(stream) for _ in range(20)]
        assert daemon.status().totals.computed_tokens - before < 200
        daemon.kill()
        daemon.launch()
        deltas += stream
        assert daemon.status().totals.computed_tokens < 200
    rows = np.vstack([delta.logits for delta in deltas if delta.tokens])
    assert rows.tobytes() == ask(restart(daemon, disk_cache=0), words(3000), **options)[1]


@pytest.mark.parametrize("kind", ["dense", pytest.param("hybrid", marks=long)])
def test_a_conversation_resumes_from_disk_and_takes_its_own_files_with_it(daemons, models, kind):
    def send(name, message):
        with daemon.connect() as client:
            talk = client.conversation(name, system=text(700, 0))
            return talk.send(message, **SAMPLED).result().usage

    daemon = daemons.start(model=models[kind])
    send("a", text(500, 1))
    of_a = len(files_of(restart(daemon)))
    assert send("a", "more").disk_cached_tokens > 1150
    assert send("b", text(500, 2)).cached_tokens > 650
    of_both = len(files_of(restart(daemon)))
    with daemon.connect() as client:
        client.conversation("b").clear()
        assert of_a <= len(files_of(daemon)) < of_both - 14
        assert send("a", "again").disk_cached_tokens > 1200
        client.conversation("a").delete()  # while its last turn may still be being written
    stop(daemon)
    assert list(folder_of(daemon).iterdir()) == []


@long
def test_prompts_are_deleted_on_request_even_while_the_disk_cache_is_off(daemons):
    daemon = daemons.start()
    for is_running in (True, False):
        ask(daemon, words(500))
        count = len(wait_for_files(daemon, 15))
        if not is_running:
            stop(daemon)
        assert re.search(r"Would free \d.* [KM]B", prune(daemon, "--dry-run"))
        assert len(files_of(daemon)) >= count
        assert "Freed" in prune(daemon)
        assert list(folder_of(daemon).iterdir()) == []
    with daemon.launch().wait_ready().connect() as client:
        client.conversation("a").send(text(500, 1), **SAMPLED).result()
    assert files_of(restart(daemon, disk_cache=0))
    with daemon.connect() as client:
        client.conversation("a").delete()
    assert files_of(daemon) == []


@long
def test_an_unloaded_model_finds_its_prompts_again(daemons):
    wanted = ask(daemon := daemons.start(), words(3000), keep_alive=0)[1]
    until(lambda: daemon.status().models[0].state == "unloaded")
    wait_for_files(daemon, 93)
    usage, logits = ask(daemon, words(3000))
    assert (usage.disk_cached_tokens, logits) == (2976, wanted)


def test_an_unused_prefix_gives_its_memory_back_and_then_comes_from_disk(daemons):
    def anonymous_kb():
        status = Path(f"/proc/{daemon.status().workers[0].pid}/status").read_text()
        return int(re.search(r"RssAnon:\s+(\d+)", status)[1])

    daemon, prompt = daemons.start(keep_prefixes=1, kv="f32"), words(4000)
    with daemon.connect() as client:
        stream = client.generate(prompt, **SAMPLED | {"max_tokens": 30}, logits=True)
        rows = [next(stream).logits]
        wait_for_files(daemon, 122)
        held_kb, full_kb = bytes_on_disk(daemon) // 1024, anonymous_kb()
        rows += [delta.logits for delta in stream if delta.tokens]
    until(lambda: not daemon.status().workers[0].kv_tokens_used)
    until(lambda: anonymous_kb() < full_kb - 0.7 * held_kb)
    usage, logits = ask(daemon, prompt, max_tokens=30)
    assert (usage.disk_cached_tokens, logits) == (3968, np.vstack(rows).tobytes())
