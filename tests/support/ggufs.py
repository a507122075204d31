"""Writes GGUF files: of a checkpoint's folder, and of a tiny random Mamba, LFM2 and Gemma 3."""

import json
import re

import gguf
import numpy as np

from tests.support import converter, tiny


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
        writer.add_tokenizer_model("gemma4" if writer.arch == "gemma4" else "llama")
        if writer.arch == "gemma4":
            writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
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
        add = {
            bool: writer.add_bool,
            float: writer.add_float32,
            list: writer.add_array,
            str: writer.add_string,
        }.get(type(value), writer.add_uint32)
        add(f"{writer.arch}.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stays_float(name, values):
    return values.ndim == 1 or re.search(r"ffn_gate_inp|conv(1d)?\.weight|\.bias", name)


def write_model(folder, path, *, architecture=None, kind="F16", keys=None, edit=None, **options):
    """Convert a checkpoint's folder to a GGUF whose matrices have the type `kind`.

    `keys` changes the architecture's metadata, where None deletes. `edit` may change the dict of
    tensors, in which one of bytes is paired with its type's name.
    """
    own_architecture, numbers, tensors = converter.convert(folder)
    writer = gguf.GGUFWriter(path, architecture or own_architecture, **options)
    add_tokenizer(writer, folder, len(tensors["token_embd.weight"]))
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        data, stored = (
            values
            if isinstance(values, tuple)
            else (None, "F32" if stays_float(name, values) else kind)
        )
        stored = gguf.GGMLQuantizationType[stored]
        writer.add_tensor(
            name, gguf.quantize(values, stored) if data is None else data, raw_dtype=stored
        )
    file_type = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")
    writer.add_file_type(gguf.LlamaFileType[file_type])
    finish(writer, {k: v for k, v in (numbers | (keys or {})).items() if v is not None})
    return path


def write_llama(folder, path, *, architecture="llama", **options):
    return write_model(folder, path, architecture=architecture, **options)


def damage(content, end, rng):
    """Return a file's bytes with a few of those before `end` changed, and sometimes cut short."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        extreme = rng.choice([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 0x7FC00000, 0x7F800000])
        at = rng.randrange(end)
        patch = rng.choice(
            [
                bytes([content[at] ^ 1 << rng.randrange(8)]),
                bytes([rng.randrange(44)]),  # may be another type
                extreme.to_bytes(8, "little")[: rng.choice([4, 8])],
            ]
        )
        content[at : at + len(patch)] = patch
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.05 else content)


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


def write_gemma3(path, *, width=128, heads=4, dim=32, layers=6):
    """Write a model whose first five layers attend to a sliding window of 16 positions."""
    writer = gguf.GGUFWriter(path, "gemma3")
    norms = ["attn", "post_attention", "ffn", "post_ffw"]
    square = ["ffn_gate", "ffn_up", "ffn_down"]
    own = {f"{name}_norm": (width,) for name in norms} | dict.fromkeys(square, (width, width))
    own |= {"attn_q": (heads * dim, width), "attn_output": (width, heads * dim)}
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
            "attention.head_count": heads,
            "attention.key_length": dim,
            "attention.value_length": dim,
            "attention.head_count_kv": 1,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.sliding_window": 16,
        },
    )
    return path
