"""Two replicas on a real local Ray."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import ollama
import openai
import pytest

from tests.fixtures.embedding_texts import QUERY, TEXTS
from tests.support import clusters, embedders
from tests.support.daemons import (
    LANEWAY,
    REAL_MODEL,
    children_of,
    clean_environment,
    is_running,
    until,
)

pytestmark = pytest.mark.ray

KEY = {"x_api_key": "one"}
HELLO = [{"role": "user", "content": "What is the capital of France?"}]
STORY = {
    "model": "any",
    "messages": [{"role": "user", "content": "Tell a long story about a café. 🙂"}],
    "max_tokens": 400,
    "temperature": 1,
    "extra_body": {"ignore_eos": True},
}


@pytest.fixture(scope="module")
def cluster(real_daemon, cache_dir, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("one\ntwo background\n")
    with clusters.cluster(REAL_MODEL, cache_dir, replicas=2, api_key_file=keys) as cluster:
        yield cluster.wait_ready()
        processes = clusters.descendants(cluster.process.pid)
        assert cluster.stop() == 0
        until(lambda: not any(map(is_running, processes)))


def api(server, key="one"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def test_the_official_packages_get_what_one_daemon_gives(cluster, real_daemon):
    request = {"model": "any", "messages": HELLO, "seed": 1, "max_tokens": 20, "logprobs": True}
    with api(cluster) as client, api(real_daemon) as single:
        wanted = single.chat.completions.create(**request).choices
        assert client.chat.completions.create(**request).choices == wanted
        chunks = client.chat.completions.create(**request, stream=True)
        assert (
            "".join(c.choices[0].delta.content or "" for c in chunks) == wanted[0].message.content
        )
        assert [model.id for model in client.models.list()] == [REAL_MODEL]
        greedy = client.responses.create(model="any", input=HELLO, temperature=0).output_text
        with pytest.raises(openai.BadRequestError, match="context holds 8192"):
            client.responses.create(model="any", input="a " * 9000, stream=True)
    assert "Paris" in greedy
    with anthropic.Anthropic(base_url=cluster.url, api_key="one") as client:
        reply = client.messages.create(
            model="any", messages=HELLO, max_tokens=99, extra_body={"temperature": 0}
        )
    assert reply.content[0].text == greedy
    client = ollama.Client(cluster.url, headers={"Authorization": "Bearer one"})
    assert client.chat("any", HELLO, options={"temperature": 0}).message.content == greedy


def test_no_process_runs_at_a_lower_priority_than_the_command(cluster):
    processes = clusters.descendants(cluster.process.pid)
    assert len(processes) > 10
    assert clusters.niceness(processes) == {os.nice(0)}


def test_keys_limits_and_browser_checks_hold(cluster):
    assert cluster.http("/health")[0] == cluster.http("/")[0] == 200
    assert cluster.http("/v1/models")[0] == 401
    assert cluster.http("/v1/models", Origin="http://elsewhere.example", **KEY)[0] == 403
    assert cluster.http("/v1/models", Host="elsewhere.example", **KEY)[0] == 403
    assert cluster.http("/tokenize", {"text": "a" * 2**22}, **KEY)[0] == 413
    assert cluster.http("/tokenize", {"text": "a " * 2**19}, **KEY)[2]["count"] > 2**18
    assert "no timeline" in cluster.http("/timeline", **KEY)[2]["error"]["message"]

    def cached(key):
        with api(cluster, key) as client:
            usage = client.responses.create(
                model="", input="A secret. " * 9, max_output_tokens=16
            ).usage
        return usage.input_tokens_details.cached_tokens > 40

    assert [cached("one"), cached("one")] == [False, True]
    assert not cached("two")


def test_a_keys_priority_holds_and_a_client_that_leaves_stops_its_work(cluster):
    before = cluster.metric("generated_tokens_total", **KEY)
    with api(cluster, "two") as client:
        endless = STORY | {"max_tokens": 8000}
        with client.chat.completions.create(**endless, stream=True) as stream:
            next(stream)
            until(lambda: cluster.metric('lanes{priority="background"}', **KEY))
        until(lambda: not cluster.metric("lanes", **KEY))
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**endless, timeout=2)
        until(lambda: not cluster.metric("lanes", **KEY))
    assert cluster.metric("generated_tokens_total", **KEY) - before < 4000


def test_conversations_hit_the_cache_as_often_as_on_one_daemon(cluster, daemons):
    def hit_rate(server):
        def talk(topic):
            messages, usages = [], []
            for question in (f"Tell me about {topic}.", "Why?", "Go on.", "Sum it up."):
                messages.append({"role": "user", "content": question})
                reply = client.chat.completions.create(
                    model="", messages=messages, max_tokens=24, temperature=0
                )
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
                usages.append(reply.usage)
            return usages

        with api(server) as client, ThreadPoolExecutor(3) as pool:
            topics = ["owls", "rain", "chess", "tea", "Mars", "jazz", "maps", "salt", "bees"]
            usages = [usage for turns in pool.map(talk, topics) for usage in turns]
        cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
        return cached / sum(usage.prompt_tokens for usage in usages)

    before = {pid: cpu_ns(pid) for pid in cluster.daemons()}
    spread, single = hit_rate(cluster), hit_rate(daemons.start(http="127.0.0.1:0"))
    print(f"hit rates: {spread:.3f} on the cluster, {single:.3f} on one daemon")
    assert spread >= 0.9 * single > 0.6
    used = [cpu_ns(pid) - then for pid, then in before.items()]
    assert min(used) > max(used) / 10, "one replica had nearly all the work"


def cpu_ns(daemon):
    (worker,) = (pid for pid, name in children_of(daemon).items() if name.endswith("worker"))
    return int(Path(f"/proc/{worker}/schedstat").read_text().split()[0])


@pytest.mark.parametrize(
    "victim", [lambda daemon: daemon, clusters.parent_of], ids=["daemon", "actor"]
)
def test_a_stream_goes_on_unchanged_when_its_replica_is_killed(cluster, victim):
    until(lambda: cluster.metric("kv_tokens{", **KEY) and len(cluster.daemons()) == 2)
    with api(cluster) as client:
        wanted = client.chat.completions.create(**STORY, seed=7).choices[0].message.content
        until(lambda: cluster.http("/metrics", **KEY)[2].count("laneway_kv_tokens{") == 2)
        before = {pid: cpu_ns(pid) for pid in cluster.daemons()}
        stream = client.chat.completions.create(**STORY, seed=7, stream=True)
        chunks = [next(stream) for _ in range(30)]
        busy = max(before, key=lambda pid: cpu_ns(pid) - before[pid])
        (other,) = before.keys() - {busy}
        os.kill(victim(busy), signal.SIGKILL)
        chunks += stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    assert cpu_ns(other) - before[other] > 10**8, "the other replica did not finish it"
    until(lambda: not is_running(busy))


def test_embeddings_and_reranking_reach_the_model_of_their_kind(tiny_model, cache_dir):
    models = [tiny_model, embedders.FOLDER / "bert-cls", embedders.FOLDER / "bert-reranker"]
    with clusters.cluster(models, cache_dir, replicas=1, weights="bf16") as cluster:
        with api(cluster.wait_ready()) as client:
            data = client.embeddings.create(model="any", input=TEXTS[:5]).data
            with pytest.raises(openai.BadRequestError, match=r"input\[1\]: it has"):
                client.embeddings.create(model="any", input=["a", TEXTS[-1]])
        wanted = embedders.reference("bert-cls")["vectors"][:5]
        assert embedders.cosines([item.embedding for item in data], wanted).min() > 0.9999
        body = {"query": QUERY, "documents": TEXTS[1:], "raw_scores": True}
        scores = [hit["relevance_score"] for hit in cluster.http("/rerank", body)[2]["results"]]
        wanted = sorted(embedders.reference("bert-reranker")["scores"], reverse=True)
        assert scores == pytest.approx(wanted, abs=0.002)


def test_a_model_that_cannot_load_ends_the_command_with_the_cause(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    with clusters.cluster(tmp_path, tmp_path, replicas=1) as cluster:
        assert cluster.process.wait() == 3
        assert "novel" in cluster.log
        assert "cannot deploy on Ray" in cluster.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --http"),
        (["--http=0.0.0.0:0"], "--api-key-file"),
        (["--http=localhost:0", "--replicas=0"], "at least 1"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(flags, cause):
    run = subprocess.run(
        [LANEWAY, "cluster", *flags], capture_output=True, text=True, env=clean_environment()
    )
    assert (run.returncode, cause in run.stderr) == (2, True)
