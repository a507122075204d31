"""The mean absolute error of log-probabilities against transformers, by weight and KV type."""

import json
import tempfile
from pathlib import Path

import numpy as np

from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from tests.support import oracle, tiny
from tests.support.daemons import REAL_MODEL
from tests.support.hub import locate

TYPES = [
    ("bf16", "f32"),
    ("bf16", "f16"),
    ("bf16", "q16"),
    ("bf16", "q8"),
    ("q8", "q16"),
    ("q6", "q16"),
    ("q4", "q16"),
]


def mean_error(engine, reference):
    *given, _ = tokens = reference["tokens"]
    rows = engine.step([Span(1, given, len(given))])
    logprobs = [oracle.log_softmax(row)[t] for row, t in zip(rows, tokens[1:], strict=True)]
    return np.abs(np.subtract(logprobs, reference["logprobs"])).mean()


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_errors(label, folder, reference_file):
    reference = json.loads(reference_file.read_text())
    with tempfile.TemporaryDirectory() as cache:
        engines = (
            tiny.load_engine(folder, Path(cache), KernelFamily(), w, kv=kv) for w, kv in TYPES
        )
        errors = [mean_error(engine, reference) for engine in engines]
    print_row(label, *(np.format_float_positional(e, 2, False, fractional=False) for e in errors))


def main():
    print_row("Weights, KV", *(f"`{weights}`, `{kv}`" for weights, kv in TYPES))
    print("|---" * (1 + len(TYPES)) + "|")
    print_errors("SmolLM2-135M", locate(REAL_MODEL), tiny.ARCHITECTURES.parent / "reference.json")
    for name in tiny.ARCHITECTURE_NAMES:
        print_errors(
            f"Tiny `{name}`",
            tiny.ARCHITECTURES / name,
            tiny.ARCHITECTURES / name / "reference.json",
        )


if __name__ == "__main__":
    main()
