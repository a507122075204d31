"""SmolLM2-135M against transformers in float32."""

from types import SimpleNamespace

import numpy as np
import pytest

from laneway_engine.checkpoint.layout import Layout
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from tests.support import oracle, tiny
from tests.support.daemons import REAL_MODEL
from tests.support.hub import locate

# llama.cpp's file, and its perplexity on the reference's passage
Q4_K_M_FILE_BYTES, Q4_K_M_PERPLEXITY = 105_453_696, 18.217


@pytest.fixture
def logprobs(reference, cache_dir):
    def compute(weights, kv="q16"):
        tokens = reference["tokens"]
        engine = tiny.load_engine(locate(REAL_MODEL), cache_dir, KernelFamily(), weights, kv=kv)
        rows = engine.step([Span(1, tokens[:-1], len(tokens) - 1)])
        return np.array(
            [oracle.log_softmax(row)[t] for row, t in zip(rows, tokens[1:], strict=True)]
        )

    return compute


def perplexity(logprobs):
    return np.exp(-np.mean(logprobs))


def test_bf16_log_probabilities_match(logprobs, reference):
    assert np.abs(logprobs("bf16") - reference["logprobs"]).mean() < 0.02


def test_a_q16_cache_is_as_accurate_as_an_f16_one(logprobs, reference):
    q16, f16 = (
        np.abs(logprobs("bf16", kv) - reference["logprobs"]).mean() for kv in ("q16", "f16")
    )
    assert q16 < f16 < 0.02


def test_q8_perplexity_is_within_one_and_a_half_percent(logprobs, reference):
    assert perplexity(logprobs("q8")) == pytest.approx(perplexity(reference["logprobs"]), rel=0.015)


def test_q4_is_no_worse_than_q4_k_m_in_no_more_bytes(logprobs, cache_dir):
    assert perplexity(logprobs("q4")) <= Q4_K_M_PERPLEXITY
    assert tiny.pack(locate(REAL_MODEL), "q4", cache_dir).stat().st_size <= Q4_K_M_FILE_BYTES


@pytest.mark.long
def test_each_further_bit_brings_the_log_probabilities_closer(logprobs, reference):
    errors = [np.abs(logprobs(w) - reference["logprobs"]).mean() for w in ("q5", "q6", "q8")]
    assert errors[0] < 0.2
    assert errors[1] < 0.8 * errors[0]
    assert errors[2] < 0.8 * errors[1]


def test_q4_of_a_model_with_true_k_types_is_no_larger_than_its_q4_k_m():
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}  # the 1.7B's
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 49152}
    config = tiny.config(**shape, tie_word_embeddings=True)
    layout = Layout.plan(SimpleNamespace(config=config, type_to_keep=lambda *_: None), "q4")
    assert set(layout.table.types.values()) == {"Q4_K", "Q6_K"}
    assert layout.size <= 1_055_609_056
