"""Embedding models and rerankers in the engine, beside sentence-transformers."""

import ctypes
import json
import random
from array import array

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from laneway_abi.pooling import Pooling
from laneway_daemon.text.inputs import encode_inputs
from laneway_daemon.text.messages import EncodeInputs
from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from laneway_engine.checkpoint.gguf.container import read_gguf
from laneway_engine.checkpoint.layout import Layout
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError, Span
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.models import graph_for
from tests.fixtures.embedding_texts import QUERY, TEXTS
from tests.support import embedder_ggufs, embedders, tiny
from tests.support.embedders import EMBEDDERS, FOLDER, NAMES, cosines, reference


def spans_of(name, tokenizer_json=None, **options):
    tokenizer = Tokenizer.from_str(tokenizer_json or (FOLDER / name / "tokenizer.json").read_text())
    tokenizer.padding = None
    pooling = graph_for(SafetensorsCheckpoint(FOLDER / name).config).pooling
    texts, query = (TEXTS[1:], QUERY) if pooling.kind == "rerank" else (TEXTS, None)
    task = EncodeInputs(
        texts, "", 0, pooling.max_length, 160, True, pooling, query=query, **options
    )
    encoded = encode_inputs(tokenizer.compile(), task)
    pairs = enumerate(zip(encoded.tokens, encoded.marks, strict=True))
    return [Span(number, array("I", tokens), 1, marks) for number, (tokens, marks) in pairs]


def rows_of(engine, spans):
    rows = engine.step(spans).copy()
    for span in spans:
        engine.drop(span.sequence)
    return rows


def load(model, cache_dir, family=None, weights="bf16", threads=2):
    family = family or KernelFamily()
    return tiny.load_engine(model, cache_dir, family, weights, threads=threads, max_rows=2000)


def assert_agrees(rows, name, key="vectors"):
    if name in EMBEDDERS:
        assert cosines(rows, reference(name)[key]).min() > 0.99999
    else:
        np.testing.assert_allclose(rows[:, 0], reference(name)["scores"], atol=0.002)


@pytest.mark.parametrize("name", NAMES)
def test_each_architecture_and_pooling_agrees_with_sentence_transformers(name, cache_dir, family):
    engine = load(FOLDER / name, cache_dir, family)
    assert_agrees(rows_of(engine, spans_of(name)), name)
    if name in EMBEDDERS:
        assert_agrees(rows_of(engine, spans_of(name, prefix="find this: ")), name, "queries")


@pytest.mark.parametrize(
    "name", sorted(set(NAMES) - {"bert-max", "bert-reranker", "nomic_bert-reranker"})
)
def test_a_gguf_gives_the_same_rows_and_an_encoders_gives_the_same_tokens(name, tmp_path):
    checkpoint = GgufCheckpoint(read_gguf([embedder_ggufs.write(name, tmp_path / "model.gguf")]))
    spans = spans_of(name)
    if "bert" in name:
        assert spans_of(name, checkpoint.text_files()["tokenizer.json"].decode()) == spans
    assert_agrees(rows_of(load(checkpoint, tmp_path), spans), name)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("bert-reranker", {}, "lacks a layer of its classifier"),
        ("bert-cls", {"pooling_type": 9}, "pooling_type '?9"),
        ("bert-cls", {"attention.causal": True}, "attention.causal"),
    ],
)
def test_a_gguf_that_would_give_wrong_rows_is_refused(name, keys, cause, tmp_path):
    with pytest.raises(LoadError, match=cause):
        GgufCheckpoint(read_gguf([embedder_ggufs.write(name, tmp_path / "model.gguf", keys)]))


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("name", ["bert-reranker", "gemma3_text", "qwen3"])
def test_a_row_is_the_same_alone_and_in_any_batch(name, weights, cache_dir, family):
    one, two = (load(FOLDER / name, cache_dir, family, weights, threads) for threads in (1, 2))
    spans = spans_of(name)
    alone = np.concatenate([rows_of(one, [span]) for span in spans])
    order = random.Random(0).sample(range(len(spans)), len(spans))
    np.testing.assert_array_equal(rows_of(two, [spans[index] for index in order]), alone[order])


def test_an_input_in_chunks_gives_a_causal_embedder_the_same_row(cache_dir):
    engine, span = load(FOLDER / "qwen3", cache_dir, weights="q8"), spans_of("qwen3")[-1]
    whole = rows_of(engine, [span])
    engine.step([span._replace(tokens=span.tokens[:77], logit_rows=0)])
    np.testing.assert_array_equal(rows_of(engine, [span._replace(tokens=span.tokens[77:])]), whole)


@pytest.mark.parametrize("name", ["bert-reranker", "gemma3_text", "qwen3-mean"])
def test_a_pass_that_always_pauses_still_ends_with_other_steps_between(name, cache_dir):
    engine, spans = load(FOLDER / name, cache_dir, weights="q8"), spans_of(name)
    wanted, signal, pauses = rows_of(engine, spans), ctypes.c_uint64(8), 0
    while (rows := engine.step(spans[1:], ctypes.addressof(signal), resting=7)) is None:
        pauses += 1
        assert engine.pages_used == 0
        assert pauses < 50
        np.testing.assert_array_equal(rows_of(engine, spans[:1]), wanted[:1])
    assert pauses > 8
    np.testing.assert_array_equal(rows, wanted[1:])


def test_a_sparse_embedders_pass_pauses_by_itself_and_keeps_its_routing(tmp_path, monkeypatch):
    monkeypatch.setattr("laneway_engine.native.engine._PAUSE_AFTER_NS", 1)
    checkpoint = SafetensorsCheckpoint(tiny.ARCHITECTURES / "qwen3_moe")
    checkpoint.config["laneway_pooling"] = {"mode": "cls"}
    engine, spans, signal = load(checkpoint, tmp_path), spans_of("qwen3"), ctypes.c_uint64()
    wanted, steps = rows_of(engine, spans), []
    while not steps or steps[-1] is None:
        steps.append(engine.step(spans, ctypes.addressof(signal)))
    assert len(steps) > 10
    np.testing.assert_array_equal(steps[-1], wanted)


@pytest.mark.parametrize("dense", [False, True])
def test_of_gemma_3s_that_pool_only_ollamas_embedding_gemma_is_two_way(ggufs, tmp_path, dense):
    layers = {f"dense.{n}.weight": np.eye(32, dtype=np.float32) for n in range(2 * dense)}
    folder = tiny.copy_architecture("gemma3_text", tmp_path / "model")
    keys = {"pooling_type": 1, "normalize_embeddings": True}
    path = ggufs.write_model(
        folder, tmp_path / "m.gguf", keys=keys, edit=lambda t: t.update(layers)
    )
    graph = graph_for(GgufCheckpoint(read_gguf([path])).config)
    assert (any(op.two_way for op in graph.ops), len(graph.pooling.dense)) == (dense, len(layers))


def test_the_forms_in_which_published_checkpoints_are_saved_are_read(tmp_path):
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    folder = embedders.copy(
        "bert-cls", tmp_path / "old", {"tokenizer_config.json": {"model_max_length": 10**30}}
    )
    (folder / "1_Pooling/config.json").write_bytes(json.dumps(flags).encode("utf-8-sig"))
    tiny.write_json(
        folder / "sentence_bert_config.json", {"max_seq_length": 9, "do_lower_case": True}
    )
    tensors = load_file(folder / "model.safetensors")
    old = {
        f"bert.{n}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in tensors.items()
    }
    save_file(old, folder / "model.safetensors")
    graph = graph_for(SafetensorsCheckpoint(folder).config)
    assert (graph.context, graph.pooling.mode, graph.pooling.lower_case) == (9, "cls", True)
    assert_agrees(rows_of(load(folder, tmp_path), spans_of("bert-cls")), "bert-cls")


def test_an_encoder_without_modules_takes_the_mean(tmp_path):
    folder = embedders.copy("bert-cls", tmp_path / "bare", {"modules.json": None})
    assert graph_for(SafetensorsCheckpoint(folder).config).pooling == Pooling(max_length=290)


def test_nomics_own_config_gives_the_same_graph():
    config = SafetensorsCheckpoint(FOLDER / "nomic_bert").config
    own = {key: config[key] for key in ("model_type", "vocab_size", "laneway_pooling")}
    own |= {"n_embd": 32, "n_inner": 64, "n_layer": 2, "n_head": 2, "n_positions": 8192}
    assert graph_for(own | {"rotary_emb_base": 1000}).digest() == graph_for(config).digest()
    own["laneway_pooling"] = {"max_length": 8192}
    assert [graph_for(own | {"rotary_scaling_factor": f}).context for f in (None, 2)] == [
        8192,
        2048,
    ]


def modules(*kinds, path="1_Pooling"):
    return {"modules.json": [{"type": k, "path": path * (k != "Transformer")} for k in kinds]}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("bert-cls", {"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}, "weightedmean"),
        ("bert-cls", {"1_Pooling/config.json": {"pooling_mode": ["cls", "max"]}}, "'cls', 'max'"),
        ("bert-cls", {"1_Pooling/config.json": None}, "1_Pooling/config.json"),
        ("bert-cls", modules("Transformer", "Pooling", "LSTM"), "lists Transformer, Pooling, LSTM"),
        ("bert-cls", modules("Transformer", "Pooling", path="../x"), "outside the checkpoint"),
        ("bert-cls", {"modules.json": [1]}, "modules.json: Expected `object`"),
        ("bert-cls", {"sentence_bert_config.json": {"max_seq_length": -1}}, "max_length"),
        ("bert-cls", {"config.json": {"position_embedding_type": "alibi"}}, "position_embedding"),
        ("bert-max", {"2_Dense/config.json": {"activation_function": "nn.ReLU"}}, "ReLU"),
        ("bert-reranker", {"config.json": {"id2label": {"0": "a", "1": "b"}}}, "has 2 labels"),
        ("gemma3_text", {"modules.json": None}, "has no modules.json"),
        ("qwen3", {"config.json": {"model_type": "lfm2"}}, "not supported as an embedding model"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_is_refused(name, changes, cause, tmp_path):
    folder = embedders.copy(name, tmp_path / "model", changes)
    with pytest.raises(LoadError, match=cause):
        Layout.plan(SafetensorsCheckpoint(folder), "q8")
