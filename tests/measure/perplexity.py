"""Perplexity beside llama.cpp's on the same file: python -m tests.measure.perplexity [GGUF...]

Without arguments, llama.cpp quantises SmolLM2-135M to every type. Any GGUF that is given must have
SmolLM2's vocabulary.
"""

import ctypes
import json
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from laneway_engine.checkpoint.gguf.container import read_gguf
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import KernelFamily
from laneway_engine.kernels.types import WEIGHT_CODES
from tests.measure.accuracy import print_row
from tests.support import ggufs, oracle, tiny
from tests.support.daemons import REAL_MODEL
from tests.support.hub import locate

WINDOWS, WINDOW = 16, 512  # as in llama-perplexity, the second half of each window is scored
WIDTH = 768
_FILE_TYPES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}


def windows():
    text = (tiny.ARCHITECTURES.parent / "passage.txt").read_text() + "".join(topics.values())
    tokenizer = Tokenizer.from_str((locate(REAL_MODEL) / "tokenizer.json").read_text())
    tokens = tokenizer.compile().encode(text).ids
    return np.reshape(tokens[: WINDOWS * WINDOW], (WINDOWS, WINDOW)).tolist()


def score(logits_of):
    """The log-probabilities of the scored tokens. `logits_of` gives a row for each token."""
    return np.array(
        [
            oracle.log_softmax(row)[token]
            for tokens in windows()
            for row, token in zip(
                logits_of(tokens[:-1])[-WINDOW // 2 :], tokens[-WINDOW // 2 :], strict=True
            )
        ]
    )


def native_scores(model, cache, weights="q8"):
    engine = tiny.load_engine(model, cache, KernelFamily(), weights)

    def logits_of(tokens):
        logits = engine.step([Span(1, tokens, WINDOW // 2)])
        engine.drop(1)
        return logits

    return score(logits_of)


def llama_cpp_scores(path):
    llama = llama_cpp.Llama(str(path), n_ctx=WINDOW, n_threads=2, logits_all=True, verbose=False)

    def logits_of(tokens):
        llama.reset()
        llama.eval(tokens)
        return llama.scores[: len(tokens)]

    return score(logits_of)


def widen(source, folder):
    """Copy SmolLM2-135M with zeros added to its rows, since K types need multiples of 256.

    It computes the same logits, with three more heads that add nothing.
    """
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    share = config["hidden_size"] / WIDTH
    sizes = {config["hidden_size"]: WIDTH, 3 * 64: 4 * 64}
    tensors = {
        name: np.pad(np.float32(t), [(0, sizes.get(n, n) - n) for n in t.shape])
        * np.float32(share**0.5 if "norm" in name else 1)
        for name, t in load_file(source / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    config |= {"hidden_size": WIDTH, "num_attention_heads": 12, "num_key_value_heads": 4}
    config |= {"head_dim": 64, "rms_norm_eps": config["rms_norm_eps"] * share}
    tiny.write_json(folder / "config.json", config)
    return folder


def write_quantised(folder, kind):
    """Write a GGUF in which every matrix has the type `kind`, or a mix such as Q4_K_M."""
    path, f16 = folder / f"{kind}.gguf", folder / "F16.gguf"
    if kind in ("F32", "F16", "BF16", "MXFP4"):  # llama.cpp keeps MXFP4 for experts
        return ggufs.write_model(folder, path, kind=kind)
    if not f16.exists():
        ggufs.write_model(folder, f16)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{_FILE_TYPES.get(kind, kind)}")
    options.pure = kind in WEIGHT_CODES
    assert not llama_cpp.llama_model_quantize(bytes(f16), bytes(path), ctypes.byref(options))
    return path


def write_as_floats(path, copy):
    """Copy a GGUF with each tensor dequantised, so that llama.cpp rounds none of its inputs."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(copy, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    ggufs.finish(writer, {})
    return copy


def perplexity(scores):
    return f"{np.exp(-scores.mean()):.3f}"


def difference(ours, theirs):
    """How much higher our perplexity is, with its standard error."""
    gaps = theirs - ours
    return f"{np.expm1(gaps.mean()):+.2%} ± {gaps.std() / len(gaps) ** 0.5:.2%}"


def print_comparison(path, *, with_floats):
    with tempfile.TemporaryDirectory() as scratch:
        ours = native_scores(GgufCheckpoint(read_gguf([path])), Path(scratch))
        theirs, exact = llama_cpp_scores(path), ""
        if with_floats:
            exact = difference(ours, llama_cpp_scores(write_as_floats(path, Path(scratch, "copy"))))
    print_row(path.stem, perplexity(ours), perplexity(theirs), difference(ours, theirs), exact)


def main(paths=()):
    print_row("File", "Laneway", "llama.cpp", "Difference", "From its weights as floats")
    print("|---" * 5 + "|")
    for path in paths:
        print_comparison(Path(path), with_floats=False)
    if paths:
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = widen(locate(REAL_MODEL), Path(scratch, "wide"))
        for kind in WEIGHT_CODES:
            print_comparison(write_quantised(folder, kind), with_floats=kind.endswith(("K", "XS")))
        ours = native_scores(folder, Path(scratch), "q4")
        theirs = llama_cpp_scores(write_quantised(folder, "Q4_K_M"))
        print_row("q4, Q4_K_M", perplexity(ours), perplexity(theirs), difference(ours, theirs), "")


if __name__ == "__main__":
    main(sys.argv[1:])
