"""Tiny random checkpoints, with a small SentencePiece tokenizer."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from laneway_engine.checkpoint.cache import ensure_packed
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.native.cache_shape import CacheShape
from laneway_engine.native.engine import NativeEngine
from laneway_engine.native.kv import KVStore

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"
)
ARCHITECTURES = Path(__file__).parents[1] / "fixtures/architectures"
ARCHITECTURE_NAMES = sorted(path.name for path in ARCHITECTURES.iterdir())
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SPECIAL = ["<unk>", "<s>", "</s>"]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
FIRST_BYTE = len(SPECIAL)  # the token of byte 0


def config(**changes):
    return {
        "model_type": "llama",
        "vocab_size": 301,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    } | changes


def random_tensors(c, seed=0):
    rng = np.random.default_rng(seed)
    width, inner, heads = c["hidden_size"], c["intermediate_size"], c["num_attention_heads"]
    dim = c.get("head_dim") or width // heads
    q, kv = heads * dim, c["num_key_value_heads"] * dim
    shapes = {"model.embed_tokens.weight": (c["vocab_size"], width), "model.norm.weight": (width,)}
    if not c["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (c["vocab_size"], width)
    for layer in range(c["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        shapes[f"{at}.input_layernorm.weight"] = shapes[f"{at}.post_attention_layernorm.weight"] = (
            width,
        )
        for name, shape in {
            "self_attn.q": (q, width),
            "self_attn.k": (kv, width),
            "self_attn.v": (kv, width),
            "self_attn.o": (width, q),
            "mlp.gate": (inner, width),
            "mlp.up": (inner, width),
            "mlp.down": (width, inner),
        }.items():
            shapes[f"{at}.{name}_proj.weight"] = shape
            if c.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"{at}.{name}_proj.bias"] = shape[:1]
    tensors = {
        name: (rng.normal("norm" in name, 1 / np.sqrt(shape[-1]), shape)).astype(np.float32)
        for name, shape in shapes.items()
    }
    if "lm_head.weight" in tensors:  # a residual stream of unit size, as the layers' outputs are
        tensors["model.embed_tokens.weight"] *= np.sqrt(width)
    return tensors


def sentencepiece_tokenizer(tags=()):
    """Like Llama 2's: byte fallback, a marker for spaces, and a BOS that it adds itself."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *"abcdehlo"]
    merges = [[SPACE, "a"], [SPACE, SPACE], ["h", "e"], [SPACE, "he"], ["l", "l"]]
    pieces += ["".join(merge) for merge in merges]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": s, "special": True, **flags} for i, s in enumerate(SPECIAL)
        ]
        + [
            {"id": i, "content": s, "special": False, **flags}
            for i, s in enumerate(tags, len(pieces))
        ],
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": "first",
            "split": False,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: token for token, piece in enumerate(pieces)},
            "merges": merges,
        },
    }


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_text_files(folder, template=TEMPLATE, tags=()):
    write_json(folder / "tokenizer.json", sentencepiece_tokenizer(tags))
    write_json(
        folder / "tokenizer_config.json",
        {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
    )
    return folder


def write_checkpoint(folder, *, template=TEMPLATE, tags=(), seed=0, **changes):
    folder.mkdir(exist_ok=True)
    c = config(**changes)
    write_json(folder / "config.json", c)
    save_file(random_tensors(c, seed), folder / "model.safetensors")
    return write_text_files(folder, template, tags)


def copy_architecture(name, folder):
    """One of the checkpoints that transformers wrote, with the tiny tokenizer."""
    return write_text_files(shutil.copytree(ARCHITECTURES / name, folder))


def copy_with_long_context(name, folder):
    """As Qwen3.5's does, its template opens the reasoning, and leaves it out of earlier turns."""
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    write_text_files(copy_architecture(name, folder), turns + "[assistant]<think>", ["<think>"])
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 8192
    write_json(folder / "config.json", config)
    return folder


def pack(model, weights, cache_dir):
    checkpoint = SafetensorsCheckpoint(model) if isinstance(model, Path) else model
    return ensure_packed(checkpoint, weights, cache_dir)


def load_engine(
    folder, cache_dir, family, weights="q8", *, kv="f16", threads=2, pages=128, max_rows=1100
):
    packed = PackedWeights.open(pack(folder, weights, cache_dir))
    shape = CacheShape(packed, kv, 4096)
    pages += 24 * shape.cost.running(pages)
    store = KVStore(shape, pages, lanes=8, max_rows=max_rows)
    return NativeEngine(
        packed,
        store,
        family,
        threads=threads,
        decode_threads=threads,
        lanes=8,
        max_rows=max_rows,
        context=4096,
    )
