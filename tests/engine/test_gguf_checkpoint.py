"""A GGUF as a checkpoint: the same model as its folder, and as llama.cpp finds in it."""

import json
import os
import random
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest

from laneway_engine.checkpoint.cache import ensure_packed
from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from laneway_engine.checkpoint.gguf.container import read_gguf
from laneway_engine.contract import LoadError, Span, Unsupported
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.models import graph_for
from tests.support import ggufs, oracle, tiny

TOKENS = random.Random(0).choices(range(3, 301), k=100)
# A GGUF cannot state these settings of the fixtures, so its model has what llama.cpp assumes.
AS_A_GGUF_STATES = {
    "gemma3": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": tiny.YARN | {"rope_theta": 1e4}},
    "mistral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "qwen3_moe-mixed": None,  # nor can it state dense layers among sparse ones
    "qwen2": {"use_sliding_window": False},
}
NAMES = [name for name in tiny.ARCHITECTURE_NAMES if AS_A_GGUF_STATES.get(name, {}) is not None]
# A GGUF holds these ones' rope divisors or decay rates in another form, or their heads reordered.
ROUNDED = ("llama", "qwen3_5", "qwen3_5_moe")
SPARSE_OR_HYBRID = ("gemma4", "gpt_oss", "granitemoe", "lfm2", "qwen3_5_moe", "qwen3_moe")
Q_PROJ, K_PROJ = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "qk")


def write_folder(name, folder):
    if name == "smollm3":  # llama.cpp leaves rope out of every fourth layer, and loads no MLP bias
        return tiny.write_checkpoint(folder, model_type=name, num_hidden_layers=5)
    config = json.loads((tiny.copy_architecture(name, folder) / "config.json").read_text())
    config.get("text_config", config).update(AS_A_GGUF_STATES.get(name, {}))
    tiny.write_json(folder / "config.json", config)
    return folder


@pytest.fixture
def write(tmp_path):
    """Writes a new GGUF of an architecture. Its folder is `tmp_path / name`."""

    def write_gguf(name, kind="BF16", **options):
        folder, path = tmp_path / name, tmp_path / f"{len([*tmp_path.iterdir()])}.gguf"
        return ggufs.write_model(
            folder if folder.exists() else write_folder(name, folder), path, kind=kind, **options
        )

    return write_gguf


def checkpoint(*paths):
    return GgufCheckpoint(read_gguf(paths))


@pytest.fixture
def logits(tmp_path):
    def compute(model):
        engine = tiny.load_engine(model, tmp_path / "cache", KernelFamily(), "bf16", kv="f32")
        return engine.step([Span(1, TOKENS, len(TOKENS))]).copy()

    return compute


@pytest.mark.parametrize("name", NAMES)
def test_a_gguf_gives_the_logits_of_its_folder(write, logits, tmp_path, name):
    ours, folders = logits(checkpoint(write(name))), logits(tmp_path / name)
    np.testing.assert_allclose(ours, folders, rtol=0, atol=1e-4 * (name in ROUNDED))


def error_against_llama_cpp(path, logits):
    """The mean absolute difference of all log-probabilities."""
    from llama_cpp import Llama

    theirs = Llama(str(path), n_ctx=1024, n_threads=1, logits_all=True, type_k=0, verbose=False)
    theirs.eval(TOKENS)
    ours = oracle.log_softmax(logits(checkpoint(path)))
    return np.abs(ours - oracle.log_softmax(theirs.scores[: len(TOKENS)])).mean()


@pytest.mark.gguf
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in NAMES),
        ("gemma3_text", {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": None}),
        ("gemma3_text", {"attention.sliding_window": None}),
        ("llama", {"rope.scaling.factor": 2.0, "rope.scaling.attn_factor": 1.5}),
        ("mistral", {"rope.scale_linear": 4.0, "rope.freq_base": None}),
        ("mistral", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        ("phi3", {"attention.sliding_window": 41}),
        ("phi3", {"rope.scaling.original_context_length": 1024}),
        ("qwen3-yarn", {"rope.scaling.original_context_length": None}),
        ("qwen3-yarn", {"rope.scaling.attn_factor": 0.8}),
    ],
)
def test_a_gguf_gives_the_logits_that_llama_cpp_does(write, logits, name, keys):
    assert error_against_llama_cpp(write(name, "F32", keys=keys), logits) < 0.01


@pytest.mark.gguf
@pytest.mark.parametrize("layers", [61, 62])
def test_gemma_3s_query_scale_and_windows_follow_its_depth_as_in_llama_cpp(
    tmp_path, logits, layers
):
    path = ggufs.write_gemma3(tmp_path / "m.gguf", width=64, heads=1, layers=layers)
    assert error_against_llama_cpp(path, logits) < 0.03


@pytest.mark.parametrize("rows", [slice(None), slice(3, 29), slice(17, 18)])
def test_quantised_queries_and_keys_come_back_in_the_order_of_transformers(write, tmp_path, rows):
    model = checkpoint(write("smollm3", "Q4_0"))
    original = tiny.random_tensors(json.loads((tmp_path / "smollm3/config.json").read_text()))
    for name in (Q_PROJ, K_PROJ):
        assert model.type_to_keep(name, original[name].shape) == "Q4_0"
        expected = gguf.quantize(original[name][rows], gguf.GGMLQuantizationType.Q4_0)
        np.testing.assert_array_equal(model.read_blocks(name, original[name].shape, rows), expected)


def test_queries_keys_and_values_may_be_fused_into_one_tensor(write, logits):
    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)

    fused, separate = checkpoint(write("llama", edit=fuse)), checkpoint(write("llama"))
    np.testing.assert_array_equal(logits(fused), logits(separate))


def test_a_bias_that_the_file_leaves_out_is_zero(write, logits):
    name = "blk.1.attn_output.bias"
    absent = checkpoint(write("llama", edit=lambda tensors: tensors.pop(name)))
    zero = checkpoint(write("llama", edit=lambda tensors: tensors[name].fill(0)))
    np.testing.assert_array_equal(logits(absent), logits(zero))


def test_a_split_file_gives_the_logits_of_a_whole_one(write, logits, tmp_path):
    write("phi3", split_max_tensors=7, small_first_shard=True)
    parts = sorted(tmp_path.glob("*-of-*.gguf"))
    assert len(parts) == 4
    np.testing.assert_array_equal(logits(checkpoint(*parts)), logits(checkpoint(write("phi3"))))


@pytest.mark.parametrize(
    ("keys", "same_as"),
    [
        (  # the 1B
            {
                "rope.global.freq_base": 5e4,
                "rope.local.freq_base": 100.0,
                "final_logit_softcapping": 30.0,
            },
            {"rope.freq_base": 5e4, "rope.freq_base_swa": 100.0, "rope.scaling.factor": None},
        ),
        (  # the larger ones
            {"context_length": 131072, "mm.tokens_per_image": 256, "vision.block_count": 27},
            {"context_length": 131072, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
        ),
    ],
)
def test_ollamas_gemma_3_is_the_model_that_llama_cpps_converter_writes(
    write, logits, keys, same_as
):
    def drop_last_token(tensors):
        tensors["token_embd.weight"] = tensors["token_embd.weight"][:-1]

    def add_vision(tensors):
        drop_last_token(tensors)
        tensors["v.blk.0.attn_q.bias"] = tensors["mm.mm_soft_emb_norm.weight"] = np.ones(8, "f4")

    unsaid = ["attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa"]
    unsaid += ["rope.scaling.type", "rope.scaling.factor"]
    ollamas = checkpoint(write("gemma3", keys=dict.fromkeys(unsaid) | keys, edit=add_vision))
    plain = checkpoint(write("gemma3", keys=same_as))
    np.testing.assert_array_equal(logits(ollamas), logits(plain)[:, :-1])
    assert len(json.loads(ollamas.text_files()["tokenizer.json"])["model"]["vocab"]) == 300


def put(name, values):
    return {"edit": lambda tensors: tensors.update({name: values})}


ONES = np.ones(32, np.float32)
LACKING = [
    ("llama", {"architecture": "mamba"}, "architecture 'mamba'"),
    ("llama", {"keys": {"expert_count": 8}}, r"mixture of experts .*'llama.expert_count' is 8"),
    ("llama", {"keys": {"attention.max_alibi_bias": 8.0}}, "ALiBi"),
    ("llama", {"keys": {"attention.causal": False}}, "two-way attention"),
    ("llama", {"keys": {"attention.sliding_window": 9}}, "llama.attention.sliding_window"),
    ("llama", {"keys": {"rope.scaling.type": "novel"}}, "rope scaling 'novel'"),
    ("llama", {"keys": {"rope.scaling.type": "yarn"}}, "YaRN together with a tensor"),
    ("llama", {"keys": {"attention.head_count_kv": [1, 2]}}, "layers that differ"),
    ("llama", {"keys": {"attention.value_length": 32}}, "keys of 16 with values of 32"),
    ("qwen2", {"keys": {"rope.dimension_count": 8}}, "rope on 8 of a head's 16"),
    ("qwen2", {"keys": {"rope.scaling.type": "longrope"}}, "LongRoPE without"),
    ("qwen2", {"keys": {"feed_forward_length": 100}}, "100 inputs, not a multiple of 32"),
    ("qwen2", put("output.bias", np.ones(301, "f4")), "tensor 'output.bias'"),
    ("qwen3", {"keys": {"pooling_type": 4}}, "a reranker of the architecture"),
    ("qwen3", put("blk.2.attn_norm.weight", ONES), "tensor 'blk.2.attn_norm.weight'"),
    ("qwen3-yarn", {"keys": {"rope.scaling.yarn_beta_fast": 64.0}}, "yarn_beta_fast"),
    ("gemma3", {"keys": {"final_logit_softcapping": 30.0}}, "soft-capping"),
    ("gemma4", {"edit": lambda t: t.pop("blk.1.layer_output_scale.weight")}, "without its scales"),
    ("gemma4", put("blk.3.attn_qkv.weight", ONES), "fused projections"),
    ("gemma3", put("dense.0.weight", ONES), "tensor 'dense.0.weight'"),
    ("qwen2", put("output_norm.weight", (np.ones(34, "u1"), "Q8_0")), "type Q8_0 of the tensor"),
    (
        "qwen2",
        put("blk.0.attn_q.weight", (np.ones((32, 32), "i1"), "I8")),
        "type I8 of the tensor blk.0.attn_q.weight",
    ),
]
DAMAGED = [
    ("llama", {"architecture": "clip"}, "projector, not a model"),
    ("llama", {"keys": {"block_count": None}}, "missing required field `block_count`"),
    ("llama", {"keys": {"block_count": 2**31}}, "block_count"),
    ("llama", {"keys": {"embedding_length": "wide"}}, "embedding_length"),
    ("llama", {"keys": {"rope.freq_base": float("nan")}}, "rope.freq_base"),
    ("llama", {"keys": {"attention.head_count_kv": 3}}, "cannot share 3"),
    ("llama", {"keys": {"block_count": 3}}, "has no tensor blk.2.attn_norm.weight"),
    ("llama", {"keys": {"feed_forward_length": 96}}, r"\[64, 32\], but .* implies \[96, 32\]"),
    ("llama", {"edit": dict.clear}, "has no tensors"),
    ("llama", put("rope_freqs.weight", ONES), r"rope_freqs.weight .* implies F32 of \[8\]"),
    ("llama", put("rope_freqs.weight", 0 * ONES[:8]), "the model that the GGUF describes"),
    ("qwen2", put("token_embd.weight", np.ones((9, 32), "f4")), "301 tokens, but embeddings for 9"),
    ("gemma3", {"keys": {"attention.sliding_window_pattern": [True]}}, "1 of its 3 layers"),
]


@pytest.mark.parametrize(("name", "options", "cause"), LACKING)
def test_what_the_native_engine_would_not_apply_is_unsupported(write, name, options, cause):
    with pytest.raises(Unsupported, match=cause):
        checkpoint(write(name, **options))


@pytest.mark.parametrize(("name", "options", "cause"), DAMAGED)
def test_a_file_that_no_engine_could_run_is_refused_with_the_cause(write, name, options, cause):
    with pytest.raises(LoadError, match=cause) as refusal:
        checkpoint(write(name, **options))
    assert not isinstance(refusal.value, Unsupported)
    assert "config.json" not in str(refusal.value)


def test_an_adapter_is_refused_though_it_names_a_native_architecture(write):
    model = read_gguf([write("llama")])
    with pytest.raises(LoadError, match="an adapter, not a model"):
        GgufCheckpoint(replace(model, metadata=model.metadata | {"general.type": "adapter"}))


def test_keys_that_change_nothing_are_accepted(write):
    keys = {"expert_count": 0, "attention.causal": True, "attention.head_count_kv": [1, 1]}
    keys |= {"vocab_size": 301, "rope.scaling.finetuned": True, "pooling_type": 0}
    assert checkpoint(write("llama", keys=keys)).config == checkpoint(write("llama")).config


@pytest.mark.parametrize("width", [None, 0])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe", "qwen3_5_moe"])
def test_a_sparse_model_needs_no_dense_width(write, logits, name, width):
    without = checkpoint(write(name, keys={"feed_forward_length": width}))
    np.testing.assert_array_equal(logits(without), logits(checkpoint(write(name))))


def test_qwen_3_5s_draft_layers_are_left_out(write, logits):
    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [1, 0, 1, 0]}
    drafting = checkpoint(write("qwen3_5", keys=keys, **put("blk.3.nextn.enorm.weight", ONES)))
    np.testing.assert_array_equal(logits(drafting), logits(checkpoint(write("qwen3_5"))))


def test_yarn_in_a_gguf_stretches_the_context(write):
    assert (
        graph_for(checkpoint(write("qwen3-yarn", keys={"context_length": 256})).config).context
        == 1024
    )


def test_a_weight_that_is_not_finite_is_named(write, tmp_path):
    path = write("llama", **put("output_norm.weight", np.inf * ONES))
    with pytest.raises(LoadError, match=r"output_norm\.weight holds NaN or infinity"):
        ensure_packed(checkpoint(path), "q8", tmp_path)


def test_a_file_cut_while_it_is_packed_gives_an_error_and_no_packed_file(write, tmp_path):
    path = write("smollm3")
    with pytest.raises(LoadError, match="changed"):
        ensure_packed(checkpoint(path), "q8", tmp_path, lambda done, total: os.truncate(path, 9000))
    assert not list(tmp_path.glob("*.weights"))


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["gemma3", "llama", "phi3", "qwen3-yarn", "gemma4_text-moe", "qwen3_5_moe"]
)
def test_random_damage_is_packed_or_gives_a_load_error(write, tmp_path, name):
    path, rng, packed = write(name, "Q8_0"), random.Random(name), 0
    whole, first = path.read_bytes(), next(iter(read_gguf([path]).tensors.values())).offset
    for _ in range(300):
        path.write_bytes(ggufs.damage(whole, rng.choice([first, first, len(whole)]), rng))
        with suppress(LoadError):
            ensure_packed(checkpoint(path), "q8", tmp_path / "cache").unlink()
            packed += 1
    assert 30 < packed < 270


@pytest.mark.parametrize("name", ["gemma3", "llama", "phi3", "qwen3-yarn", *SPARSE_OR_HYBRID])
def test_any_value_of_any_key_gives_a_finite_graph_or_a_load_error(write, name):
    model, rng, built = read_gguf([write(name)]), random.Random(name), 0
    keys = [key for key in model.metadata if not key.startswith("tokenizer.")]
    values = [0, 1, 2, 3, -1, 16, 2**24, 2**63, True, "", "yarn", "longrope", [], [0], ["a"], [1.5]]
    values += [0.0, 1.0, 1e-45, 1e-9, 1e9, 1e38, float("inf"), float("nan")]
    for _ in range(500):
        changes = {key: rng.choice(values) for key in rng.sample(keys, rng.randint(1, 2))}
        with suppress(LoadError):
            config = GgufCheckpoint(replace(model, metadata=model.metadata | changes)).config
            vectors = [
                v for op in graph_for(config).ops for v in op.vectors if isinstance(v, tuple)
            ]
            assert np.isfinite(np.concatenate(vectors, dtype=np.float32)).all(), changes
            built += 1
    assert built > 20
