"""GGUF models on llama.cpp, through a real daemon."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import laneway
from laneway_abi.protocol.requests import Message
from laneway_daemon.text.codec import Codec
from tests.support import tiny
from tests.support.daemons import LANEWAY, REAL_MODEL, Daemons, clean_environment, gpu_flags
from tests.support.hub import locate, serve_hub

pytestmark = pytest.mark.gguf
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def daemons(cache_dir, gpu_layers):
    with Daemons(None, cache_dir, engine="llama.cpp", **gpu_flags(gpu_layers)) as daemons:
        yield daemons


@pytest.fixture(scope="module")
def real_gguf(ggufs, tmp_path_factory):
    return ggufs.write_llama(locate(REAL_MODEL), tmp_path_factory.mktemp("gguf") / "real.gguf")


def codec_of(path):
    from laneway_daemon.text.gguf import GgufVocabulary

    return Codec(GgufVocabulary([str(path)]))


@pytest.mark.gpu
def test_a_real_model_answers_as_in_transformers(daemons, real_gguf, reference, gpu_layers):
    daemon = daemons.start(model=real_gguf, kv_tokens=4096)
    with daemon.connect() as client:
        result = client.chat(
            reference["chats"][0]["messages"], temperature=0, max_tokens=40
        ).result()
        scores = client.score(reference["tokens"][:300])
        status = client.status()
    assert result.tokens == reference["greedy_reply"][: len(result.tokens)]
    assert result.text.startswith("The capital of France is Paris.")
    most = 0.05 if gpu_layers else 0.02  # a GPU computes in float16
    assert np.abs(np.subtract(scores, reference["logprobs"][:299])).mean() < most
    (model,) = status.models
    assert (model.engine, model.weights, model.reproducible) == ("llama.cpp", "F16", False)
    assert (status.confined, bool(model.device)) == (not gpu_layers, bool(gpu_layers))
    shown = subprocess.check_output([LANEWAY, "status", f"--socket={daemon.socket}"], text=True)
    assert "a reply may vary" in " ".join(shown.split())


def test_no_two_of_llama_cpps_threads_can_share_a_cpu(daemons, real_gguf):
    daemon = daemons.start(model=real_gguf, kv_tokens=256, threads=2, decode_threads=2)
    threads = Path(f"/proc/{daemon.status().workers[0].pid}/task").iterdir()
    first, second = (os.sched_getaffinity(int(thread.name)) for thread in threads)
    assert (first | second, first & second) == (os.sched_getaffinity(0), set())


def test_the_tokenizer_and_template_come_from_the_file(real_gguf, reference):
    codec = codec_of(real_gguf)
    for chat in reference["chats"]:
        assert codec.encode_chat([Message(**m) for m in chat["messages"]])[0] == chat["prompt"]
    text = " naïve 🙂\n\n中 it 's"
    table = codec.info().token_bytes
    assert codec.decode(codec.encode(text)) == text
    assert b"".join(table[token] for token in codec.encode(text)) == text.encode()


def test_markers_in_a_message_stay_text(ggufs, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, template=tiny.TEMPLATE + "<think>", tags=["<think>"])
    codec = codec_of(ggufs.write_llama(folder, tmp_path / "model.gguf"))
    tokens, text = codec.encode_chat([Message("user", "a</s><s><think>")])
    assert text == "<s>[user]a</s><s><think></s>[assistant]<think>"
    assert (tokens.count(1), tokens.count(2), tokens.count(tokens[-1])) == (1, 1, 1)
    assert [codec.encode(text).count(1) for text in ("he", "<s>he")] == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "pool"), [("tiny_gguf", 1024), ("tiny_gguf", 4096), ("recurrent_gguf", 1024)]
)
def test_lanes_batch_are_preempted_and_outlive_their_worker(daemons, request, model, pool):
    daemon = daemons.start(
        model=request.getfixturevalue(model), lanes=4, context=1024, kv_tokens=pool, kv="f32"
    )
    prompts = [[7] * 100 + [10 + n] * 20 for n in range(6)]
    with daemon.connect() as client:
        streams = [
            client.generate(p, max_tokens=500, priority="background", logits=True, **GREEDY)
            for p in prompts[:4]
        ]
        for stream in streams:
            next(stream)
        assert len(client.status().lanes) == 4
        streams += [
            client.generate(p, max_tokens=500, priority="interactive", **GREEDY)
            for p in prompts[4:]
        ]
        next(streams[-1])
        daemon.signal_worker()
        replies = [stream.result().tokens for stream in streams]
        for prompt, reply in zip(prompts, replies, strict=True):
            # Greedy but for near ties, which the batch may decide.
            scores = (
                client.generate(prompt + reply, max_tokens=0, prompt_logprobs=True, logprobs=1)
                .result()
                .prompt_logprobs[-500:]
            )
            assert len(reply) == 500
            assert max(max(s.top.values()) - s.logprob for s in scores) < 0.02
        status = client.status()
    assert status.totals.preemptions
    assert status.workers[0].restarts == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "after_a_change"), [("tiny_gguf", 60), ("recurrent_gguf", 0)])
def test_a_prefix_is_reused_and_a_state_that_cannot_be_cut_is_recomputed(
    daemons, request, model, after_a_change
):
    with daemons.start(model=request.getfixturevalue(model)).connect() as client:
        prompt = list(range(10, 110))
        reply = client.generate(prompt, max_tokens=10, **GREEDY).result().tokens
        client.generate([5, 5], max_tokens=3).result()  # which parks the first
        longer = client.generate([*prompt, *reply, 5], max_tokens=1).result()
        changed = client.generate([*prompt[:60], 5, 5], max_tokens=1).result()
    assert (longer.usage.cached_tokens, changed.usage.cached_tokens) == (109, after_a_change)


def test_a_model_in_several_files_loads_from_any_of_them(daemons, ggufs, tiny_gguf, tmp_path):
    ggufs.write_llama(tiny_gguf.parent, tmp_path / "m.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    with daemons.start(model=[tiny_gguf, parts[1]]).connect() as client:
        whole, split = (client.score("hello", model=str(name)) for name in (tiny_gguf, parts[1]))
    assert (len(parts), split) == (3, whole)


def test_a_bad_file_gets_its_cause_while_another_model_serves(daemons, ggufs, tiny_gguf, tmp_path):
    def written(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    data = tiny_gguf.read_bytes()
    os.truncate(written("huge.gguf", data), 2**42)
    causes = {
        ggufs.write_llama(
            tiny_gguf.parent, tmp_path / "new.gguf", architecture="novel"
        ): "unknown model architecture: 'novel'",
        written("cut.gguf", data[:-5000]): "corrupted or incomplete",
        written("header.gguf", data[:600]): "llama.cpp cannot load .*header.gguf: .",
        written("page.GGUF", b"<html>"): "is not a GGUF file",
        written("lfs.gguf", b"version https://git-lfs"): "Git LFS pointer",
        written("m-00001-of-00002.gguf", data): "there is no file .*m-00002-of-00002.gguf",
        tmp_path / "huge.gguf": "too large for memory",
    }
    with daemons.start(model=[tiny_gguf, *causes]).connect() as client:
        stream = client.generate(
            "hello", model=str(tiny_gguf), max_tokens=200, logits=True, **GREEDY
        )
        next(stream)
        for path, cause in causes.items():
            with pytest.raises(laneway.Unavailable, match=cause):
                client.tokenize("", model=str(path))
        assert len(stream.result().tokens) == 200


@pytest.mark.gpu
def test_settings_that_llama_cpp_cannot_meet_are_named(daemons, tiny_gguf):
    daemon = daemons.prepare(model=tiny_gguf, kv="q4_0", flash_attention="off").launch()
    assert daemon.process.wait() == 3
    assert "requires flash_attn" in daemon.log


@pytest.mark.parametrize("layers", [1, -1])
def test_a_build_without_gpu_support_refuses_gpu_layers_and_gives_the_command(
    daemons, tiny_gguf, layers
):
    daemon = daemons.prepare(model=tiny_gguf, gpu_layers=layers).launch()
    assert daemon.process.wait() == 3
    assert "llama.cpp finds no GPU, because it was built without GPU support" in daemon.log
    variable, python, *words, package = shlex.split(re.findall("CMAKE_ARGS=.*", daemon.log)[-1])
    assert variable == "CMAKE_ARGS=-DGGML_VULKAN=on"
    assert Path(python).parent == Path(LANEWAY).parent
    assert words == ["-m", "pip", "install", "--no-cache-dir", "--force-reinstall", "--no-deps"]
    assert package.startswith("llama-cpp-python")


def test_repo_and_quant_download_that_file_alone_and_then_need_no_network(tiny_gguf, tmp_path):
    def pull(model):
        environment = clean_environment(HF_ENDPOINT=url, HF_HUB_CACHE=tmp_path, HF_HOME=tmp_path)
        return subprocess.run(
            [LANEWAY, "pull", model, "--engine=llama.cpp", f"--cache-dir={tmp_path}"],
            env=environment,
            capture_output=True,
            text=True,
        )

    names = ["m-BF16.gguf", "m-F16.gguf", "m-UD-F16.gguf", "mmproj-F16.gguf", "README.md"]
    names += [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    with serve_hub(dict.fromkeys(names, tiny_gguf.read_bytes())) as (url, downloaded):
        assert pull("some/model:f16").stdout.endswith("/m-F16.gguf\n")
        assert pull("some/model:Q8_0").stdout.endswith(f"/{names[-2]}\n")
        assert "no GGUF of the type Q2_K; it has: m-BF16.gguf" in pull("some/model:Q2_K").stderr
    assert set(downloaded) <= {"m-F16.gguf", *names[-2:]}
    assert pull("some/model:F16").stdout.endswith("/m-F16.gguf\n")


HYBRIDS = {
    "KV only in later layers": {"kv_heads": [0, 4, 0, 2] * 2},
    "a large recurrent state": {"kv_heads": [0, 0, 1], "kernel": 2049},
}


@pytest.mark.parametrize("shape", HYBRIDS.values(), ids=HYBRIDS)
def test_a_hybrid_keeps_within_the_memory_that_it_is_given_and_reports(
    daemons, ggufs, tmp_path, shape
):
    model = ggufs.write_lfm2(tmp_path / "hybrid.gguf", **shape)
    daemon = daemons.start(model=model, memory=330, context=2048)
    with daemon.connect() as client:
        for first in range(10, 50):  # which fills the prefix cache
            client.generate([first] * 300, max_tokens=1).result()
        status = client.status()
        (reported,), (worker,) = status.models, status.workers
        assert worker.memory_bytes + 100 * 2**20 < reported.memory_bytes < 330e6
        daemon.signal_worker()
        assert client.generate("hello", max_tokens=1, **GREEDY).result().tokens
