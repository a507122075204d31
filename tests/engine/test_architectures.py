"""Each architecture against transformers, on the checkpoints that make_architectures.py wrote."""

import ctypes
import json
import mmap

import numpy as np
import pytest

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.plans import Load
from laneway_abi.shared_memory.rings import new_shape
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.contract import LoadError, Span
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.models import graph_for
from laneway_engine.native.cache_shape import CacheShape
from laneway_engine.native.engine import NativeEngine
from laneway_engine.native.kv import KVStore
from laneway_engine.worker.serve import load_engine
from tests.support import oracle, tiny
from tests.support.tiny import YARN

FIRST_PHI3_ROPE = {
    "type": "su",
    "short_factor": [1.0, 1.125, 1.25, 1.5, 1.75, 2.0],
    "long_factor": [1.25, 1.5, 2.0, 3.0, 5.0, 8.0],
}


def config_of(name):
    return json.loads((tiny.ARCHITECTURES / name / "config.json").read_text())


@pytest.fixture
def error(tmp_path):
    """The mean absolute error of log-probabilities, with changes to the config. None deletes."""

    def measure(name, weights="bf16", kv="f16", **changes):
        folder = tiny.copy_architecture(name, tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text |= changes
        for key in [key for key, value in text.items() if value is None]:
            del text[key]
        tiny.write_json(folder / "config.json", config)
        reference = json.loads((folder / "reference.json").read_text())
        *given, _ = tokens = reference["tokens"]
        engine = tiny.load_engine(folder, tmp_path, KernelFamily(), weights, kv=kv)
        rows = oracle.log_softmax(engine.step([Span(1, given, len(given))]))
        return np.abs(rows[range(len(given)), tokens[1:]] - reference["logprobs"]).mean()

    return measure


@pytest.mark.parametrize("name", tiny.ARCHITECTURE_NAMES)
@pytest.mark.parametrize(
    ("weights", "kv", "most"),
    [
        ("bf16", "f32", 0.0002),
        ("bf16", "f16", 0.005),
        ("bf16", "q16", 0.005),
        ("bf16", "q8", 0.05),
        ("q8", "f16", 0.15),
    ],
)
def test_log_probabilities_match_transformers(error, name, weights, kv, most):
    assert error(name, weights, kv) < most


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_theta": 500000.0}}),
        ("mistral", {"sliding_window": 38}),
        ("phi3", {"sliding_window": 42}),
        ("phi3", {"original_max_position_embeddings": 1024}),
        ("phi3", {"max_position_embeddings": 512}),
        ("qwen2", {"sliding_window": 8}),
        ("qwen3-yarn", {"rope_parameters": YARN | {"attention_factor": 1.0}}),
        ("qwen3-yarn", {"rope_parameters": YARN | {"beta_fast": 8}}),
        ("qwen3-yarn", {"rope_parameters": YARN | {"truncate": False}}),
        ("smollm3", {"no_rope_layers": [1, 1, 1]}),
        ("smollm3", {"sliding_window": 14}),
        ("gemma3_text", {"sliding_window": 12}),
        ("gemma3_text", {"query_pre_attn_scalar": 32}),
        ("gemma4", {"sliding_window": 12}),
        ("gemma4", {"final_logit_softcapping": 5.0}),
        ("gemma4_text-moe", {"top_k_experts": 3}),
        ("gpt_oss", {"swiglu_limit": 2.0}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"rope_parameters": YARN}),
        ("granite", {"attention_multiplier": 0.25}),
        ("granitemoe", {"num_experts_per_tok": 1}),
        ("granitemoe", {"residual_multiplier": 0.5}),
        ("qwen3_5", {"value_heads_are_tiled": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_the_fixtures_would_show_a_small_mistake(error, name, changes):
    assert error(name, **changes) > 0.02


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("qwen2", {"rope_theta": 10000.0}),
        ("phi3", {"rope_scaling": FIRST_PHI3_ROPE, "partial_rotary_factor": 0.75}),
        ("qwen3-yarn", {"rope_scaling": YARN, "max_position_embeddings": 256}),
        ("qwen3-yarn", {"rope_scaling": YARN | {"factor": None}}),
        ("smollm3", {"no_rope_layers": None}),
        (
            "gemma3_text",
            {
                "sliding_window_pattern": 3,
                "rope_local_base_freq": 100.0,
                "rope_theta": 50000.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_a_config_as_transformers_4_wrote_it_means_the_same(error, name, older):
    assert error(name, kv="f32", layer_types=None, rope_parameters=None, **older) < 0.0002


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("gemma4", {"per_layer_config": None, "global_head_dim": 32, "rope_parameters": None}),
        (
            "gemma4_text-moe",
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        (
            "gpt_oss",
            {"layer_types": None, "rope_scaling": YARN | {"truncate": False, "rope_theta": 1e4}},
        ),
        (
            "lfm2",
            {
                "layer_types": None,
                "full_attn_idxs": [1],
                "intermediate_size": None,
                "block_ff_dim": 90,
            },
        ),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 2}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 5}),
    ],
)
def test_the_fields_of_the_first_published_configs_mean_the_same(error, name, older):
    assert error(name, kv="f32", **older) < 0.0002


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 3 layers"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        (
            {"model_type": "smollm3", "no_rope_layers": [1], "rope_parameters": None},
            "1 no_rope_layers for 3 layers",
        ),
    ],
)
def test_a_setting_that_would_change_the_logits_is_refused(changes, cause):
    with pytest.raises(LoadError, match=cause):
        graph_for(config_of("gemma3_text") | changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_scaling": FIRST_PHI3_ROPE}, "needs 8 short and long factors, and has 6 and 6"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "cannot turn 3"),
        ({"model_type": "llama", "rope_scaling": YARN | {"rope_theta": 1}}, "base above 1"),
    ],
)
def test_a_rope_whose_fields_conflict_is_refused(changes, cause):
    with pytest.raises(LoadError, match=cause):
        graph_for(config_of("phi3") | changes)


@pytest.mark.parametrize("tied", [False, True])
def test_a_wrapper_decides_whether_its_text_models_head_is_tied(tied):
    config = config_of("qwen3_5") | {"tie_word_embeddings": tied}
    config["text_config"]["tie_word_embeddings"] = not tied
    assert graph_for(config).head.name == ("model.embed_tokens" if tied else "lm_head")


def test_an_mlp_without_hidden_values_is_refused():
    with pytest.raises(LoadError, match="each MLP 0 hidden values"):
        graph_for(config_of("lfm2") | {"intermediate_size": 1})


def test_yarn_stretches_a_context_that_the_config_leaves_at_its_original_length():
    config = config_of("qwen3-yarn")
    assert graph_for(config | {"max_position_embeddings": 256}).context == 1024
    assert graph_for(config | {"max_position_embeddings": 2000}).context == 2000


@pytest.mark.parametrize(("context", "expected"), [(128, "short_logprobs"), (129, "logprobs")])
def test_longrope_chooses_its_factors_by_the_served_context(tmp_path, context, expected):
    reference = json.loads((tiny.ARCHITECTURES / "phi3/reference.json").read_text())
    *given, _ = tokens = reference["tokens"][:128]
    spec = ModelSpec("phi3", "phi3", engine="native", context=context, kv="f32", kv_tokens=256)
    load = Load(0, spec, [], 2, 2, 1, 256, False, 2**30, new_shape(1, 1), new_shape(1, 1))
    with tiny.pack(tiny.ARCHITECTURES / "phi3", "bf16", tmp_path).open("rb") as file:
        engine, _ = load_engine(file, load, KernelFamily())
    rows = oracle.log_softmax(engine.step([Span(1, given, len(given))]))
    assert np.abs(rows[range(127), tokens[1:]] - reference[expected][:127]).mean() < 0.0002


def test_a_table_that_is_only_looked_up_stays_on_disk_until_a_row_is_used(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, vocab_size=200_000)
    weights = PackedWeights.open(tiny.pack(folder, "bf16", tmp_path))
    (table,) = weights.layout.lookup_only_extents
    assert table.size > 38e6
    assert weights.layout.resident_bytes < 39e6  # the head, which is as large, and the layers

    def pages_in_memory():
        name, flags = "model.embed_tokens", (ctypes.c_char * (table.size // mmap.PAGESIZE))()
        start = weights.address(name, "panels") - weights.layout.extents[name, "panels"].offset
        address, size = ctypes.c_void_p(start + table.offset), ctypes.c_size_t(table.size)
        assert not ctypes.CDLL(None).mincore(address, size, flags)
        return np.frombuffer(flags, np.uint8) & 1

    weights.advise()
    store = KVStore(CacheShape(weights, "f16", 64), 4, lanes=1, max_rows=8)
    engine = NativeEngine(
        weights, store, KernelFamily(), threads=1, decode_threads=1, lanes=1, max_rows=8, context=64
    )
    engine.step([Span(1, [5], 1)])
    middle = slice(table.size // mmap.PAGESIZE // 3, table.size // mmap.PAGESIZE * 2 // 3)
    assert not pages_in_memory()[middle].any()  # reading ahead may reach its ends
    engine.step([Span(1, [100_000], 1)])
    assert 1 <= pages_in_memory()[middle].sum() <= 2
