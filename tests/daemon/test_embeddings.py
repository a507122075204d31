"""Embeddings and reranking, through a real daemon that also serves a chat model."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest

import laneway
from tests.fixtures.embedding_texts import QUERY, TEXTS
from tests.support import embedder_ggufs, embedders
from tests.support.daemons import ANY_PORT, LANEWAY, REAL_MODEL, Daemons, clean_environment, until
from tests.support.embedders import FOLDER, REAL_EMBEDDER, REAL_RERANKER, cosines, scores_in_order
from tests.support.hub import serve_hub

EMBEDDER, RERANKER = str(FOLDER / "bert-max"), str(FOLDER / "bert-reranker")
SHORT, LONG = TEXTS[1:5], "word " * 300
EXAMPLE = Path(__file__).parents[2] / "examples/ask_notes.py"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def daemon(tiny_model, cache_dir):
    with Daemons([EMBEDDER, RERANKER, tiny_model], cache_dir) as daemons:
        yield daemons.start(http=ANY_PORT, weights="bf16", context=2048)


@pytest.fixture
def client(daemon):
    with daemon.connect() as client:
        yield client


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_a_request_that_names_no_model_goes_to_the_one_of_its_kind(daemon, client, tiny_model):
    vectors, hits = (
        client.embed(TEXTS, truncate=True),
        client.rerank(QUERY, TEXTS[1:], truncate=True),
    )
    assert (vectors.dtype, vectors.shape) == (np.float32, (len(TEXTS), 24))
    np.testing.assert_allclose(vectors, embedders.reference("bert-max")["vectors"], atol=0.003)
    scores = embedders.reference("bert-reranker")["scores"]
    np.testing.assert_allclose([hit.score for hit in hits], sorted(scores)[::-1], atol=0.002)
    np.testing.assert_allclose(scores_in_order(hits), scores, atol=0.002)
    assert client.rerank(QUERY, TEXTS[1:], truncate=True, top_n=2) == hits[:2]
    assert len(client.chat(HELLO, max_tokens=2, ignore_eos=True).result().tokens) == 2
    reply = daemon.http(
        "/v1/chat/completions", {"model": "gpt-4o", "messages": HELLO, "max_tokens": 1}
    )
    assert reply[2]["model"] == str(tiny_model)

    kinds = ["embedding", "rerank", "chat"]
    assert [model.kind for model in client.models()] == kinds
    assert [(m.kind, m.state) for m in client.status().models] == [(k, "ready") for k in kinds]
    until(lambda: [worker.kv_tokens_used for worker in client.status().workers[:2]] == [0, 0])
    assert daemon.http("/api/show", {"model": EMBEDDER})[2]["capabilities"] == ["embedding"]


def test_a_prompt_is_added_only_when_it_is_asked_for(client):
    queries = client.embed(SHORT, prompt="query")
    np.testing.assert_array_equal(queries, client.embed([f"find this: {text}" for text in SHORT]))
    assert not np.allclose(queries, client.embed(SHORT), atol=0.01)


def test_dimensions_are_cut_before_they_are_normalised(client):
    whole = client.embed(SHORT)
    np.testing.assert_array_equal(client.embed(SHORT, dimensions=5), whole[:, :5])
    cut = client.embed(SHORT, dimensions=5, normalize=True)
    np.testing.assert_allclose(cut, unit(whole[:, :5]), atol=1e-6)


def test_empty_lists_give_empty_answers(client):
    assert (client.embed([]).shape, client.rerank("", [])) == ((0, 24), [])


@pytest.mark.long
def test_a_list_over_the_limit_is_divided_and_keeps_its_indexes(client, daemon):
    texts = ["a", "b", "c"] * 700
    np.testing.assert_array_equal(
        client.embed(iter(texts)), np.tile(client.embed(texts[:3]), (700, 1))
    )
    with pytest.raises(
        laneway.ContextExceeded, match=r"^inputs\[2100\]: it has 1202 tokens, .* 290"
    ):
        client.embed([*texts, LONG])
    assert len(daemon.http("/api/embed", {"input": texts})[2]["embeddings"]) == 2100
    status, _, body = daemon.http("/v1/embeddings", {"input": texts * 16})
    assert (status, body["error"]["param"]) == (400, "input")
    assert "32768" in body["error"]["message"]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda c: c.embed("text"), laneway.InvalidRequest, "give a list, not a str"),
        (lambda c: c.embed(["a", None]), laneway.InvalidRequest, r"inputs\[1\]"),
        (lambda c: c.embed(["a"], dimensions=25), laneway.InvalidRequest, "vectors have 24"),
        (lambda c: c.embed(["a"], prompt="x"), laneway.InvalidRequest, "'document', 'query'"),
        (lambda c: c.embed([[2, 999, 3]]), laneway.InvalidRequest, "outside the vocabulary"),
        (lambda c: c.embed([[]]), laneway.InvalidRequest, "markers"),
        (lambda c: c.embed(["a"], model="x"), laneway.ModelNotFound, "this daemon serves"),
        (lambda c: c.embed(["a"], model=RERANKER), laneway.Unsupported, "is a reranker, and"),
        (lambda c: c.chat(HELLO, model=EMBEDDER).result(), laneway.Unsupported, "needs a chat"),
        (
            lambda c: c.rerank("a", ["b", LONG]),
            laneway.ContextExceeded,
            r"documents\[1\]: with the",
        ),
        (lambda c: c.rerank("a" * 40000, ["b"]), laneway.InvalidRequest, "query: .*32768"),
    ],
)
def test_a_bad_request_names_its_cause(client, call, error, cause):
    with pytest.raises(error, match=cause):
        call(client)


def test_a_chat_model_says_that_it_gives_no_embeddings(real_daemon):
    status, _, body = real_daemon.http("/v1/embeddings", {"model": "any", "input": "a"})
    assert status == 400
    assert "is a chat model, and this request needs an embedding model" in body["error"]["message"]


def test_the_asyncio_client_gives_the_same(daemon, client):
    async def both():
        async with laneway.connect_async(daemon.socket) as other:
            return await asyncio.gather(other.embed(SHORT), other.rerank(QUERY, SHORT))

    vectors, hits = asyncio.run(both())
    np.testing.assert_array_equal(vectors, client.embed(SHORT))
    assert hits == client.rerank(QUERY, SHORT)


def test_openais_package_gets_unit_vectors_of_texts_and_of_the_models_own_ids(daemon, client):
    wanted, ids = (
        client.embed(SHORT, normalize=True),
        [client.tokenize(t, model=EMBEDDER) for t in SHORT],
    )
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as api:

        def vectors(given, **options):
            reply = api.embeddings.create(model="text-embedding-3-small", input=given, **options)
            assert [item.index for item in reply.data] == list(range(len(reply.data)))
            return np.float32([item.embedding for item in reply.data])

        for given in (SHORT, ids):
            np.testing.assert_array_equal(vectors(given), wanted)
            np.testing.assert_array_equal(vectors(given[2], encoding_format="float"), wanted[2:3])
        np.testing.assert_allclose(vectors(SHORT, dimensions=8), unit(wanted[:, :8]), atol=1e-6)
        usage = api.embeddings.create(model="", input=SHORT).usage
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
        cut = {"extra_body": {"truncate": True}}
        too_long = client.tokenize(LONG, model=EMBEDDER)
        np.testing.assert_array_equal(vectors(too_long, **cut), vectors(LONG, **cut))
        for given, cause in [
            ([[15, 83, 11]], "check_embedding_ctx_length=False"),
            (["a", LONG], r"input\[1\]: it has 1202 tokens, and the model takes 290"),
            ([], "the list is empty"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                vectors(given)


def test_ollamas_package_gets_its_own_conventions(daemon, client):
    api, raw = ollama.Client(daemon.url), client.embed([*SHORT, LONG], truncate=True)
    reply = api.embed("any", [*SHORT, LONG], options={"num_ctx": 8}, keep_alive="5m")
    np.testing.assert_allclose(reply.embeddings, unit(raw), atol=1e-6)
    np.testing.assert_allclose(
        api.embed("any", LONG, dimensions=4).embeddings, unit(raw[-1:, :4]), atol=1e-6
    )
    np.testing.assert_array_equal(np.float32(api.embeddings("any", LONG).embedding), raw[-1])
    assert api.embed("any", "").embeddings == api.embeddings("any", "").embedding == []
    with pytest.raises(ollama.ResponseError, match=r"input\[0\]: it has 1202 tokens"):
        api.embed("any", LONG, truncate=False)


def test_reranking_has_the_shape_that_its_list_picks(daemon, client):
    texts = [*SHORT, LONG]
    hits = client.rerank(QUERY, texts, truncate=True)
    shares = pytest.approx([1 / (1 + np.exp(-hit.score)) for hit in hits])
    documents = [{"text": texts[0]}, *texts[1:]]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = daemon.http(route, {"query": QUERY, "documents": documents})[2]["results"]
        assert [result["relevance_score"] for result in results] == shares
    best, asked = hits[0], {"query": QUERY, "top_n": 1, "raw_scores": True, "truncate": True}
    assert daemon.http("/rerank", asked | {"documents": texts, "return_documents": True})[2][
        "results"
    ] == [
        {
            "index": best.index,
            "relevance_score": best.score,
            "document": {"text": texts[best.index]},
        }
    ]
    assert daemon.http("/rerank", asked | {"texts": texts})[2] == [
        {"index": best.index, "score": best.score}
    ]
    cut = daemon.http("/v2/rerank", asked | {"documents": ["a b c d"], "max_tokens_per_doc": 2})[2]
    assert cut["data"][0]["relevance_score"] == client.rerank(QUERY, ["a b"])[0].score
    for body, field in [({"texts": texts}, "texts[4]"), ({}, "documents")]:
        status, _, refusal = daemon.http("/rerank", {"query": QUERY} | body)
        assert (status, refusal["error"]["param"]) == (400, field)


def run_embed(*arguments, stdin=b"", **variables):
    command = [LANEWAY, "embed", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, env=clean_environment(**variables)
    )


@pytest.mark.long
def test_the_command_reads_lines_as_people_save_them(daemon, client, tmp_path):
    file, socket = tmp_path / "lines.txt", f"--socket={daemon.socket}"
    file.write_bytes("one \r\n\r\n  \r\ncafé\r\n".encode("utf-8-sig"))
    wanted = client.embed(["one", "café"])
    records = [json.loads(line) for line in run_embed(file, socket).stdout.splitlines()]
    assert [(record["line"], record["text"]) for record in records] == [(1, "one"), (4, "café")]
    np.testing.assert_array_equal(np.float32([record["embedding"] for record in records]), wanted)
    out = tmp_path / "out.NPY"
    assert run_embed(socket, "--out", out, stdin=file.read_bytes()).returncode == 0
    for arguments, stdin, cause in [
        (["--out", out], b"a\n\n" * 200 + LONG.encode(), b"line 401: it has 1202 tokens"),
        ([], b"\xff", b"as UTF-8"),
        ([tmp_path / "none"], b"", b"No such file"),
        (["--out", tmp_path / "none/out"], b"a", b"cannot write"),
    ]:
        done = run_embed(socket, *arguments, stdin=stdin)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    np.testing.assert_array_equal(np.load(out), wanted)


@pytest.mark.long
def test_a_private_daemon_downloads_a_models_modules_too(tmp_path):
    folder = FOLDER / "gemma3_text"
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    with serve_hub(files) as (url, _):
        places = dict.fromkeys(
            ["HF_HOME", "HF_HUB_CACHE", "LANEWAY_CACHE_DIR", "LANEWAY_STATE_DIR"], tmp_path
        )
        done = run_embed(
            "--model=some/model",
            stdin=b"a",
            HF_ENDPOINT=url,
            LANEWAY_SOCKET=tmp_path / "none",
            **places,
        )
    wanted = embedders.reference("gemma3_text")["vectors"][1]
    assert cosines(json.loads(done.stdout)["embedding"], wanted) > 0.999, done.stderr


@pytest.mark.long
def test_a_models_kind_is_known_once_it_has_downloaded_and_listing_downloads_nothing(
    daemons, tiny_model, tmp_path
):
    files = {path.name: path.read_bytes() for path in Path(RERANKER).iterdir()}
    with serve_hub(files) as (url, downloaded):
        environment = {"HF_ENDPOINT": url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}
        lazy = daemons.prepare(model=["some/model", tiny_model], on_demand=True)
        with lazy.launch(environment=environment).wait_ready().connect() as client:
            assert ([model.kind for model in client.models()], downloaded) == ([None, "chat"], [])
        daemon = daemons.prepare(model=["some/model", tiny_model]).launch(environment=environment)
        with daemon.wait_ready().connect() as client:
            until(lambda: [model.kind for model in client.models()] == ["rerank", "chat"])
            with pytest.raises(laneway.ModelNotFound, match=r"none .* is an embedding model"):
                client.embed(["a"])
            assert len(client.rerank("a", ["b"])) == 1


@pytest.mark.long
def test_a_gguf_embeds_natively_whatever_the_chat_models_flags(daemons, tmp_path):
    path = embedder_ggufs.write("nomic_bert", tmp_path / "model.gguf")
    with daemons.start(model=path, context=8192, kv="q8").connect() as client:
        wanted = embedders.reference("nomic_bert")["vectors"][:8]
        np.testing.assert_allclose(client.embed(TEXTS[:8]), wanted, atol=0.001)
        assert (client.status().context, client.status().models[0].kv) == (300, "f16")


@pytest.mark.long
@pytest.mark.parametrize(("weights", "least"), [("bf16", 0.9999), ("q8", 0.999)])
def test_published_models_agree_with_sentence_transformers(daemons, weights, least):
    vectors, scores = embedders.real_reference("vectors"), embedders.real_reference("scores")
    with daemons.start(model=[*vectors, REAL_RERANKER], weights=weights).connect() as client:
        for model, wanted in vectors.items():
            ours = client.embed(TEXTS, model=model, truncate=True)
            assert cosines(ours, wanted).min() >= least, model
            lengths = [np.linalg.norm(each, axis=1) for each in (ours, wanted)]
            np.testing.assert_allclose(*lengths, rtol=0.02)
        hits = client.rerank(QUERY, TEXTS[1:], truncate=True)
        np.testing.assert_allclose(scores_in_order(hits), scores[REAL_RERANKER], atol=0.05)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "workers"),
    [(REAL_EMBEDDER, 1), (REAL_EMBEDDER, 2), (FOLDER / "qwen3", 1)],
    ids=["two-way", "two workers", "causal"],
)
def test_killed_processes_and_other_work_change_no_bit(daemons, model, workers):
    daemon = daemons.start(model=[model, REAL_MODEL], workers=workers, lanes=3, prefill_chunk=64)
    repeats = 60 if model == REAL_EMBEDDER else 800
    with daemon.connect() as client, ThreadPoolExecutor() as pool:
        alone = np.concatenate([client.embed([text], truncate=True) for text in TEXTS])
        reply = client.chat(HELLO, seed=1, max_tokens=8).result().tokens
        indexing = pool.submit(client.embed, TEXTS * repeats, truncate=True, priority="background")
        for _ in range(2):
            until(lambda: client.status().lanes)
            daemon.signal_worker(signal.SIGKILL)
            query = client.embed(TEXTS[2:3], priority="interactive")
            np.testing.assert_array_equal(query, alone[2:3])
            chat = client.chat(HELLO, seed=1, max_tokens=8, priority="interactive")
            assert chat.result().tokens == reply
        assert not indexing.done()
        daemon.kill()
        daemon.launch()
        np.testing.assert_array_equal(indexing.result(), np.tile(alone, (repeats, 1)))


@pytest.mark.long
def test_a_client_that_leaves_stops_its_indexing(daemons):
    daemon = daemons.start(model=REAL_EMBEDDER)
    with daemon.connect() as client, daemon.raw() as raw:
        raw.send(type="embed", id=0, inputs=[""] * 22000)
        assert "the limit for vectors of 384 is 21,845" in raw.read()["message"]
        assert not client.status().totals.computed_tokens
        raw.send(type="embed", id=1, inputs=[TEXTS[9]] * 2000)
        until(lambda: daemon.status().totals.computed_tokens)
    until(lambda: not daemon.status().lanes and not daemon.status().workers[0].kv_tokens_used)
    assert daemon.status().totals.computed_tokens < 100_000


@pytest.mark.long
@pytest.mark.parametrize("rerankers", [[], [REAL_RERANKER]])
def test_the_example_answers_from_the_right_note(daemons, tmp_path, rerankers):
    (tmp_path / "story.txt").write_text(TEXTS[-1])
    (tmp_path / "home.MD").write_bytes(
        b"\xef\xbb\xbfBins go out on Monday.\r\n\r\nThe spare key is under the blue pot."
    )
    daemon = daemons.start(model=[REAL_MODEL, REAL_EMBEDDER, *rerankers])
    command = [sys.executable, EXAMPLE, tmp_path, "Where is the spare key?"]
    printed = subprocess.check_output(
        command, text=True, env=clean_environment(LANEWAY_SOCKET=daemon.socket)
    )
    assert "blue pot" in printed
    assert f"From: {tmp_path / 'home.MD'}" in printed


@pytest.mark.long
def test_a_model_of_unknown_kind_holds_up_no_other_and_gives_its_own_error(daemons, tmp_path):
    broken = embedders.copy(
        "bert-cls", tmp_path / "m", {"1_Pooling/config.json": {"pooling_mode": "odd"}}
    )
    with serve_hub({"m-Q8_0.gguf": b"GGUF"}) as (url, downloaded):
        environment = {"HF_ENDPOINT": url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}
        daemon = daemons.prepare(model=["some/model:Q8_0", EMBEDDER], on_demand=True).launch(
            environment=environment
        )
        with daemon.wait_ready().connect() as client:
            assert len(client.embed(["a"])) == 1
            assert ([model.kind for model in client.models()], downloaded) == (
                [None, "embedding"],
                [],
            )
    with (
        daemons.start(model=[broken, RERANKER]).connect() as client,
        pytest.raises(laneway.Unavailable, match="the pooling 'odd'"),
    ):
        client.embed(["a"])
