"""A GGUF that changes while it is served never gives other replies under its fingerprint."""

import os
import shutil
import signal

import pytest

import laneway
from tests.support import tiny
from tests.support.daemons import children_of

pytestmark = pytest.mark.gguf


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


def test_restarted_processes_serve_the_files_that_were_first_opened(daemons, versions, tmp_path):
    served = install(versions[0], tmp_path)
    daemon = daemons.start(model=served[0])
    with daemon.connect() as client:
        before = identify(client)
        for path in served:
            path.unlink()
        install(versions[1][1:], tmp_path)
        for pid in children_of(daemon.process.pid):
            os.kill(pid, signal.SIGKILL)
        assert identify(client) == before
        assert (client.status().workers[0].restarts, client.status().confined) == (1, True)


def test_a_file_overwritten_in_place_fails_its_stream_and_is_then_loaded_anew(
    daemons, versions, tmp_path
):
    daemon = daemons.start(model=install(versions[0], tmp_path)[0])
    with daemon.connect() as client:
        before = identify(client)
        stream = client.generate("hello", logits=True, ignore_eos=True)
        next(stream)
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
