"""What a daemon does only on a GPU. The other tests marked `gpu` also run on the CPU."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import laneway
from tests.support.daemons import LANEWAY, Daemons, gpu_flags
from tests.support.tiny import write_checkpoint

PROMPT = list(range(10, 110))


@pytest.fixture
def daemons(cache_dir, tiny_gguf):
    with Daemons(tiny_gguf, cache_dir, kv_tokens=1024, **gpu_flags(-1)) as daemons:
        yield daemons


@pytest.fixture(scope="module")
def deep_gguf(ggufs, tmp_path_factory):
    """Its weights take about 3 MB."""
    folder = write_checkpoint(tmp_path_factory.mktemp("gguf"), head_dim=32, num_hidden_layers=16)
    return ggufs.write_llama(folder, folder / "deep.gguf")


def buffers_of_at_most(size_bytes):
    """With this, llama.cpp refuses a larger buffer on a Vulkan device as it does on a full one.

    The size must hold a matrix's output for 512 tokens, or the matrix would stay on the CPU.
    """
    return {"GGML_VK_FORCE_MAX_BUFFER_SIZE": size_bytes}


@pytest.mark.gpu
def test_the_status_and_the_log_name_the_device(daemons):
    daemon = daemons.start()
    (model,) = daemon.status().models
    assert re.fullmatch(r"[A-Za-z]+0: \S.+", model.device)
    shown = subprocess.check_output([LANEWAY, "status", f"--socket={daemon.socket}"], text=True)
    assert f"on {model.device}" in " ".join(shown.split())
    assert f"on llama.cpp with {model.device}" in daemon.log


@pytest.mark.gpu
def test_all_some_or_none_of_the_layers_give_the_same_scores_and_none_stays_confined(daemons):
    scores = {}
    for layers in (0, 2, -1):
        with daemons.start(engine="llama.cpp", gpu_layers=layers).connect() as client:
            scores[layers], status = client.score(PROMPT), client.status()
        assert (status.confined, bool(status.models[0].device)) == (not layers, bool(layers))
    for layers in (2, -1):  # another device rounds in another way
        assert 0 < np.abs(np.subtract(scores[layers], scores[0])).max() < 0.03


@pytest.mark.gpu
def test_the_drivers_threads_may_use_all_of_the_workers_cpus(daemons):
    daemon = daemons.start()
    threads = Path(f"/proc/{daemon.status().workers[0].pid}/task").iterdir()
    places = {frozenset(os.sched_getaffinity(int(thread.name))) for thread in threads}
    assert places == {frozenset(os.sched_getaffinity(0))}


@pytest.mark.vulkan
@pytest.mark.parametrize(
    "hiding", [{"GGML_VK_VISIBLE_DEVICES": ""}, {"VK_ICD_FILENAMES": os.devnull}], ids=str
)
def test_a_gpu_build_without_a_device_points_to_the_driver(daemons, hiding):
    daemon = daemons.prepare().launch(environment=hiding)
    assert daemon.process.wait() == 3
    assert "finds no GPU, though it was built for Vulkan; check that the GPU's driver" in daemon.log
    assert "pip install" not in daemon.log


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("size_bytes", "advice"),
    [
        (2**20, r"load \S+deep.gguf; put fewer layers on it with --gpu-layers"),
        (2**23, "make a f16 KV pool of 16,384 tokens; lower --kv-tokens"),
    ],
    ids=["weights", "KV pool"],
)
def test_running_out_of_the_devices_memory_names_it_and_what_to_lower(
    daemons, deep_gguf, size_bytes, advice
):
    daemon = daemons.prepare(model=deep_gguf, kv_tokens=2**14)
    assert daemon.launch(environment=buffers_of_at_most(size_bytes)).process.wait() == 3
    assert re.search(
        f"the GPU is out of memory, so llama.cpp cannot {advice}.* Vulkan0: .+ refused "
        r"[\d.]+ .?B more, and had [\d.]+ .B of [\d.]+ .B free",
        daemon.log,
    )


@pytest.mark.vulkan
def test_a_client_learns_that_its_model_does_not_fit_while_another_serves(
    daemons, deep_gguf, tiny_model
):
    daemon = daemons.prepare(model=[tiny_model, deep_gguf])
    with daemon.launch(environment=buffers_of_at_most(2**20)).wait_ready().connect() as client:
        with pytest.raises(laneway.Unavailable, match="the GPU is out of memory"):
            client.score(PROMPT, model=str(deep_gguf))
        assert len(client.score(PROMPT, model=str(tiny_model))) == len(PROMPT) - 1
