"""Writes GGUF files: of a Llama checkpoint's folder, and of a tiny random Mamba and LFM2."""

import json
import re

import gguf
import numpy as np

from laneway_engine.checkpoint.tensors import Tensors
from laneway_engine.models import graph_for
from tests.support import tiny


def add_tokenizer(writer, folder, size):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    pieces = sorted(ids, key=ids.get) + [f"[PAD{n}]" for n in range(len(ids), size)]
    kinds = dict.fromkeys(pieces[len(ids) :], gguf.TokenType.UNUSED) | {
        t["content"]: gguf.TokenType.CONTROL if t["special"] else gguf.TokenType.USER_DEFINED
        for t in tokenizer["added_tokens"]
    }
    if tokenizer["model"]["byte_fallback"]:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(token) for token in range(size)])
        kinds |= {p: gguf.TokenType.BYTE for p in pieces if re.fullmatch("<0x..>", p)}
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges(tokenizer["model"]["merges"])
        writer.add_add_bos_token(False)
    writer.add_token_list(pieces)
    writer.add_token_types([kinds.get(piece, gguf.TokenType.NORMAL) for piece in pieces])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    if settings["chat_template"]:
        writer.add_chat_template(settings["chat_template"])


def finish(writer, numbers):
    for key, value in numbers.items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{writer.arch}.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(folder, path, *, architecture="llama", **options):
    c, tensors = json.loads((folder / "config.json").read_text()), Tensors(folder)
    graph, writer = graph_for(c), gguf.GGUFWriter(path, architecture, **options)
    heads = graph.attention_layers[0]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c["num_hidden_layers"])
    for vector in graph.vectors:
        values = tensors.read(vector.name, (vector.width,))
        writer.add_tensor(names.get_name(vector.name, [".weight"]), values)
    for matrix in graph.matrices:
        for module, rows in matrix.parts:
            values = tensors.read(f"{module}.weight", (rows, matrix.columns))
            if module.endswith(("q_proj", "k_proj")):  # llama.cpp turns neighbouring dimensions
                order = np.arange(rows).reshape(-1, 2, heads.dim // 2).transpose(0, 2, 1)
                values = values[order.ravel()]
            writer.add_tensor(f"{names.get_name(module)}.weight", values.astype(np.float16))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    add_tokenizer(writer, folder, c["vocab_size"])
    finish(
        writer,
        {
            "block_count": c["num_hidden_layers"],
            "context_length": graph.context,
            "embedding_length": c["hidden_size"],
            "feed_forward_length": c["intermediate_size"],
            "attention.head_count": heads.queries,
            "attention.head_count_kv": heads.kv,
            "attention.key_length": heads.dim,
            "attention.value_length": heads.dim,
            "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
            "rope.dimension_count": heads.dim,
            "rope.freq_base": float(c["rope_theta"]),
        },
    )
    return path


def write_mamba(path):
    """A recurrent model, whose state cannot be cut."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "mamba")
    width, inner, state, rank, kernel = 32, 64, 16, 4, 4
    shapes = {
        "token_embd.weight": (301, width),
        "output.weight": (301, width),
        "output_norm.weight": (width,),
    }
    for layer in range(2):
        shapes |= {
            f"blk.{layer}.{name}": shape
            for name, shape in {
                "attn_norm.weight": (width,),
                "ssm_in.weight": (2 * inner, width),
                "ssm_conv1d.weight": (inner, kernel),
                "ssm_conv1d.bias": (inner,),
                "ssm_x.weight": (rank + 2 * state, inner),
                "ssm_dt.weight": (inner, rank),
                "ssm_dt.bias": (inner,),
                "ssm_a": (inner, state),
                "ssm_d": (inner,),
                "ssm_out.weight": (width, inner),
            }.items()
        }
    for name, shape in shapes.items():
        values = rng.normal("norm" in name, shape[-1] ** -0.5, shape).astype(np.float32)
        writer.add_tensor(name, -abs(values) if name.endswith("ssm_a") else values)
    add_tokenizer(writer, tiny.write_text_files(path.parent), 301)
    finish(
        writer,
        {
            "block_count": 2,
            "context_length": 4096,
            "embedding_length": width,
            "feed_forward_length": 0,
            "attention.head_count": 0,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "ssm.conv_kernel": kernel,
            "ssm.inner_size": inner,
            "ssm.state_size": state,
            "ssm.time_step_rank": rank,
        },
    )
    return path


def add_random_weights(writer, shapes):
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal("norm" in name, shape[-1] ** -0.5, shape).astype(np.float32)
        writer.add_tensor(f"{name}.weight", values)


def write_lfm2(path, kv_heads, *, width=256, kernel=3):
    """Write a hybrid model. A layer with 0 KV heads is a convolution, with a recurrent state."""
    writer = gguf.GGUFWriter(path, "lfm2")
    heads, inner = 4, 64
    dim = width // heads
    shapes = {"token_embd": (301, width), "token_embd_norm": (width,)}
    for layer, count in enumerate(kv_heads):
        attention = {
            "attn_q_norm": (dim,),
            "attn_k_norm": (dim,),
            "attn_q": (width, width),
            "attn_k": (count * dim, width),
            "attn_v": (count * dim, width),
            "attn_output": (width, width),
        }
        convolution = {
            "shortconv.conv": (width, kernel),
            "shortconv.in_proj": (3 * width, width),
            "shortconv.out_proj": (width, width),
        }
        common = {
            "attn_norm": (width,),
            "ffn_norm": (width,),
            "ffn_gate": (inner, width),
            "ffn_up": (inner, width),
            "ffn_down": (width, inner),
        }
        own = common | (attention if count else convolution)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    add_random_weights(writer, shapes)
    add_tokenizer(writer, tiny.write_text_files(path.parent), 301)
    writer.add_head_count_kv(kv_heads)
    finish(
        writer,
        {
            "block_count": len(kv_heads),
            "context_length": 32768,
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": heads,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "shortconv.l_cache": kernel,
        },
    )
    return path


def write_gemma3(path, *, width=128, dim=32, layers=6):
    """Write a model whose first five layers attend to a sliding window of 16 positions."""
    writer = gguf.GGUFWriter(path, "gemma3")
    norms = ["attn", "post_attention", "ffn", "post_ffw"]
    square = ["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    own = {f"{name}_norm": (width,) for name in norms} | dict.fromkeys(square, (width, width))
    own |= dict.fromkeys(["attn_k", "attn_v"], (dim, width))
    own |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (dim,))
    shapes = {
        f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in own.items()
    }
    add_random_weights(writer, shapes | {"token_embd": (301, width), "output_norm": (width,)})
    add_tokenizer(writer, tiny.write_text_files(path.parent), 301)
    finish(
        writer,
        {
            "block_count": layers,
            "context_length": 4096,
            "embedding_length": width,
            "feed_forward_length": width,
            "attention.head_count": width // dim,
            "attention.head_count_kv": 1,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.sliding_window": 16,
        },
    )
    return path
