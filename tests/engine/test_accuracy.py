"""SmolLM2-135M against transformers in float32."""

import numpy as np
import pytest

from laneway_engine.checkpoint.hub import locate
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from tests.support import oracle, tiny
from tests.support.daemons import REAL_MODEL

# llama.cpp's file, and its perplexity on the reference's passage
Q4_K_M_FILE_BYTES, Q4_K_M_PERPLEXITY = 105_453_696, 0


@pytest.fixture
def logprobs(reference, cache_dir):
    def compute(weights):
        tokens = reference["tokens"]
        engine = tiny.load_engine(locate(REAL_MODEL), cache_dir, KernelFamily(), weights)
        rows = engine.step([Span(1, tokens[:-1], len(tokens) - 1)])
        return np.array(
            [oracle.log_softmax(row)[t] for row, t in zip(rows, tokens[1:], strict=True)]
        )

    return compute


def perplexity(logprobs):
    return np.exp(-np.mean(logprobs))


def test_bf16_log_probabilities_match(logprobs, reference):
    assert np.abs(logprobs("bf16") - reference["logprobs"]).mean() < 0.02


def test_q8_perplexity_is_within_one_and_a_half_percent(logprobs, reference):
    assert perplexity(logprobs("q8")) == pytest.approx(perplexity(reference["logprobs"]), rel=0.015)


def test_q4_is_no_worse_than_q4_k_m_in_no_more_bytes(logprobs, cache_dir):
    assert perplexity(logprobs("q4")) <= Q4_K_M_PERPLEXITY
    assert tiny.pack(locate(REAL_MODEL), "q4", cache_dir).stat().st_size <= Q4_K_M_FILE_BYTES
