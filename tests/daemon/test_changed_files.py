"""A file that changes while it is served never gives other replies under its fingerprint."""

import os
import shutil
import signal
from contextlib import closing, suppress

import pytest

import laneway
from laneway_daemon.overwrites import OverwriteWatch
from tests.support import tiny
from tests.support.daemons import Daemons, children_of, until

NATIVE = pytest.param("native", marks=pytest.mark.long)
LLAMA_CPP = pytest.param("llama.cpp", marks=pytest.mark.gguf)


@pytest.fixture
def daemons(tmp_path):
    """These daemons have a cache of their own, since the tests damage it."""
    with Daemons(None, tmp_path / "cache") as daemons:
        yield daemons


@pytest.fixture(scope="module")
def versions(ggufs, tmp_path_factory):
    """Return the three files of each of two models, which differ only after their first file."""
    models = []
    for seed in range(2):
        folder = tiny.write_checkpoint(tmp_path_factory.mktemp("version"), seed=seed)
        ggufs.write_llama(folder, folder / "m.gguf", split_max_tensors=8)
        models.append(sorted(folder.glob("*.gguf")))
    shutil.copy(models[0][0], models[1][0])
    return models


def install(parts, folder):
    """Copy the files over any that are there, as `cp` does."""
    return [shutil.copy(part, folder / part.name) for part in parts]


def identify(client):
    return client.score("hello"), client.status().fingerprint


@pytest.mark.parametrize("engine", [NATIVE, LLAMA_CPP])
def test_restarted_processes_serve_the_files_that_were_first_opened(
    daemons, versions, tmp_path, engine
):
    served = install(versions[0], tmp_path)
    daemon = daemons.start(model=served[0], engine=engine)
    with daemon.connect() as client:
        before = identify(client)
        for path in [*served, *tmp_path.glob("cache/*.weights")]:
            path.unlink()
        install(versions[1][1:], tmp_path)
        for pid in children_of(daemon.process.pid):
            os.kill(pid, signal.SIGKILL)
        assert identify(client) == before
        assert (client.status().workers[0].restarts, client.status().confined) == (1, True)


@pytest.mark.gguf
def test_a_file_overwritten_in_place_fails_its_stream_and_is_then_loaded_anew(
    daemons, versions, tmp_path
):
    daemon = daemons.start(model=install(versions[0], tmp_path)[0], engine="llama.cpp")
    with daemon.connect() as client:
        before = identify(client)
        stream = client.generate("hello", logits=True, ignore_eos=True)
        next(stream)
        # A step that was reported after the write would fail the stream before the next request.
        until(lambda: client.status().lanes[0].state == "paused")
        worker = daemon.signal_worker(signal.SIGSTOP)
        install(versions[1], tmp_path)
        with pytest.raises(laneway.Unavailable, match=r"m-00001-of-00003\.gguf was overwritten"):
            client.score("hello")
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(laneway.WorkerFailed, match="was overwritten"):
            stream.result()
        scores, fingerprint = identify(client)
        assert (scores != before[0], fingerprint != before[1]) == (True, True)
        install(versions[0], tmp_path)
        assert identify(client) == before


HELD = {"max_tokens": 200, "temperature": 0, "ignore_eos": True, "logits": True}


@pytest.mark.long
def test_a_packed_gguf_that_is_overwritten_finishes_its_stream_and_is_then_packed_anew(
    daemons, versions, tmp_path
):
    daemon = daemons.start(model=install(versions[0], tmp_path)[0])
    with daemon.connect() as client:
        before, reply = identify(client), client.generate("hello", **HELD).result().tokens
        next(stream := client.generate("hello", **HELD))
        install(versions[1], tmp_path)
        with pytest.raises(laneway.Unavailable, match=r"m-00001-of-00003\.gguf was overwritten"):
            client.score("hello")
        daemon.signal_worker()
        assert stream.result().tokens == reply
        scores, fingerprint = identify(client)
        assert (scores != before[0], fingerprint != before[1]) == (True, True)


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def zero_the_middle_and_set_the_time_back(path):
    before = path.stat()
    zero_the_middle(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path):
    os.truncate(path, 10)


DAMAGE = [zero_the_middle, zero_the_middle_and_set_the_time_back, cut_short]


@pytest.mark.long
@pytest.mark.parametrize(
    ("damage", "kill"),
    [(zero_the_middle_and_set_the_time_back, False), (cut_short, False), (zero_the_middle, True)],
)
def test_damage_to_packed_weights_fails_an_open_stream_and_is_then_mended(
    daemons, tiny_model, tmp_path, damage, kill
):
    daemon = daemons.start(model=tiny_model)
    with daemon.connect() as client:
        before, reply = identify(client), client.generate("hello", **HELD).result().tokens
        stream = client.generate("hello", **HELD)
        tokens = list(next(stream).tokens)
        (packed,) = tmp_path.glob("cache/*.weights")
        worker = daemon.signal_worker(signal.SIGSTOP) if kill else None  # so no step shows it first
        damage(packed)
        if worker:
            with suppress(ProcessLookupError):  # a step that it had sent may have ended it
                os.kill(worker, signal.SIGKILL)
        with pytest.raises(laneway.WorkerFailed, match=f"{packed} was overwritten"):
            tokens.extend(token for delta in stream for token in delta.tokens)
        assert tokens == reply[: len(tokens)]
        assert client.status().ready
        assert identify(client) == before
        damage(packed)  # with no request open
        assert identify(client) == before


def rename_another_over(path):
    path.with_name("other").write_text("other")
    path.with_name("other").replace(path)


def delete_both_names(path):
    os.link(path, path.with_name("link"))
    path.unlink()
    path.with_name("link").unlink()


HARMLESS = {
    "read": lambda path: path.read_bytes(),
    "deleted": lambda path: path.unlink(),
    "renamed": lambda path: path.rename(path.with_name("moved")),
    "renamed over": rename_another_over,
    "made private": lambda path: path.chmod(0o600),
    "linked": lambda path: os.link(path, path.with_name("link")),
    "linked and deleted": delete_both_names,
}


@pytest.mark.parametrize("change", [*DAMAGE, *(pytest.param(f, id=n) for n, f in HARMLESS.items())])
def test_only_a_change_of_contents_counts_as_an_overwrite(tmp_path, change):
    (path := tmp_path / "weights").write_bytes(b"x" * 10_000)
    with path.open("rb") as file, closing(OverwriteWatch({file.fileno(): "weights"})) as watch:
        assert watch.overwritten() is None
        change(path)
        assert [watch.overwritten(), watch.overwritten()] == [
            "weights" if change in DAMAGE else None
        ] * 2
