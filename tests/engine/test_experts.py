"""The forms in which checkpoints store experts, and a sparse model that does not fit in memory."""

import json
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from laneway_engine.checkpoint.gguf.container import read_gguf
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError, Span
from laneway_engine.kernels.binding import KernelFamily
from tests.support import ggufs, random_weights, tiny

FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def logits(tmp_path):
    def compute(model):
        engine = tiny.load_engine(model, tmp_path / "cache", KernelFamily(), "bf16")
        return engine.step([Span(1, range(3, 103), 100)]).copy()

    return compute


def test_experts_may_be_fused_into_two_tensors(tmp_path, logits):
    folder = tiny.copy_architecture("qwen3_moe", tmp_path / "fused")
    tensors = load_file(folder / "model.safetensors")
    for owner in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{owner}.{expert}.{part}_proj.weight") for expert in range(5)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{owner}.gate_up_proj": np.hstack([gate, up]), f"{owner}.down_proj": down}
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_array_equal(logits(folder), logits(tiny.ARCHITECTURES / "qwen3_moe"))


def test_a_missing_expert_is_named(tmp_path, logits):
    folder = tiny.copy_architecture("qwen3_moe", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"no tensor model.layers.1.mlp.experts.3.up_proj"):
        logits(folder)


def test_gpt_osss_mxfp4_experts_keep_their_codes(tmp_path, logits):
    floats, codes = (tiny.copy_architecture("gpt_oss", tmp_path / n) for n in ("floats", "codes"))
    rng, tensors = np.random.default_rng(0), load_file(floats / "model.safetensors")
    packed = dict(tensors)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, tensors):
        experts, columns, rows = packed.pop(name).shape
        pairs = rng.integers(256, size=(experts, rows, columns // 32, 16), dtype=np.uint8)
        scales = rng.integers(122, 125, size=pairs.shape[:-1], dtype=np.uint8)
        packed |= {f"{name}_blocks": pairs, f"{name}_scales": scales}
        values = FP4[np.stack([pairs & 15, pairs >> 4], -1)] * 2 ** (
            scales[..., None, None] - 127.0
        )
        tensors[name] = values.reshape(experts, rows, columns).swapaxes(1, 2).astype("f4", "C")
    save_file(tensors, floats / "model.safetensors")
    save_file(packed, codes / "model.safetensors")
    config = json.loads((codes / "config.json").read_text())
    tiny.write_json(
        codes / "config.json", config | {"quantization_config": {"quant_method": "mxfp4"}}
    )

    up = ("model.layers.1.mlp.experts.up_proj.weight", (4, 32, 32), slice(5, 30), 2)
    blocks = SafetensorsCheckpoint(codes).read_blocks(*up)
    np.testing.assert_array_equal(
        gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4),
        SafetensorsCheckpoint(floats).read(*up),
    )
    assert 0 < np.abs(logits(codes) - logits(floats)).mean() < 0.03


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "gemma4_text-moe"])
def test_a_gguf_may_give_its_experts_gates_and_ups_different_types(tmp_path, logits, name):
    def narrow_the_gates(tensors):
        for key in [key for key in tensors if re.search(r"gate(_up)?_exps.weight", key)]:
            tensors[key] = (gguf.quantize(tensors[key], gguf.GGMLQuantizationType.Q8_0), "Q8_0")

    folder = tiny.copy_architecture(name, tmp_path / name)
    mixed, plain = (
        logits(GgufCheckpoint(read_gguf([ggufs.write_model(folder, folder / file, edit=edit)])))
        for file, edit in (("mixed.gguf", narrow_the_gates), ("plain.gguf", None))
    )
    assert 0 < np.abs(mixed - plain).mean() < 0.05


@pytest.mark.long
def test_a_sparse_model_that_is_somewhat_too_large_leaves_experts_on_disk(daemons, tmp_path):
    config = tiny.config(model_type="qwen3_moe", hidden_size=256, head_dim=32, num_experts=64)
    folder = tiny.write_text_files(random_weights.write(config, tmp_path / "model"))
    options = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    replies = []
    for memory in (2000, 320):  # the experts take 151 MB, and the processes 210
        daemon = daemons.start(model=folder, weights="bf16", memory=memory)
        with daemon.connect() as client:
            replies.append(client.generate("hello", **options).result().tokens)
        assert ("experts are read from disk" in daemon.log) == (memory == 320)
    assert replies[0] == replies[1]
    daemon = daemons.prepare(model=folder, weights="bf16", memory=250).launch()
    assert daemon.process.wait() == 3
    assert "too large for memory" in daemon.log
