"""Writes a tiny embedding model or reranker as a GGUF, as llama.cpp's converter does."""

import json

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from tests.support import embedders, ggufs, tiny

_ARCHITECTURES = {
    "bert": gguf.MODEL_ARCH.BERT,
    "xlm-roberta": gguf.MODEL_ARCH.BERT,
    "nomic_bert": gguf.MODEL_ARCH.NOMIC_BERT,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA_EMBEDDING,
}
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}


def _add_encoder_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, controls = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    controls = {token["content"] for token in controls}
    if tokenizer["model"]["type"] == "WordPiece":
        pieces = sorted(vocabulary, key=vocabulary.get)
        texts = [p if p in controls else p[2:] if p[:2] == "##" else f"▁{p}" for p in pieces]
        writer.add_tokenizer_model("bert")
        writer.add_bos_token_id(vocabulary["[CLS]"])
        writer.add_sep_token_id(vocabulary["[SEP]"])
        writer.add_unk_token_id(vocabulary["[UNK]"])
    else:
        texts = [text for text, _ in vocabulary]
        writer.add_tokenizer_model("t5")
        writer.add_token_scores([score for _, score in vocabulary])
        writer.add_unk_token_id(texts.index("<unk>"))
    writer.add_token_list(texts)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in controls else kinds.NORMAL for t in texts])


def _tensors(folder, config, architecture):
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    is_encoder = "type_vocab_size" in config
    for name, values in load_file(folder / "model.safetensors").items():
        name, values = name.removeprefix("roberta.").removeprefix("bert."), np.float32(values)
        if name.startswith("pooler."):
            continue
        if name.endswith("position_embeddings.weight") and config["model_type"] == "xlm-roberta":
            values = values[2:]
        if architecture == gguf.MODEL_ARCH.GEMMA_EMBEDDING and "norm" in name:
            values += 1
        name = name.replace("classifier.weight", "classifier.out_proj.weight")
        name = name.replace("classifier.bias", "classifier.out_proj.bias")
        yield names.get_name(name if is_encoder else f"model.{name}", (".weight", ".bias")), values
    for dense in sorted(folder.glob("*_Dense")):
        values = load_file(dense / "model.safetensors")["linear.weight"]
        yield f"dense_{dense.name[0]}.weight", np.float32(values)


def write(name, path, keys=()):
    """A decoder gets the tiny SentencePiece tokenizer in place of its own, so give it tokens."""
    folder = embedders.FOLDER / name
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    numbers = {
        "block_count": config["num_hidden_layers"],
        "context_length": 298 if config["model_type"] == "xlm-roberta" else 300,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
    }
    tensors = dict(_tensors(folder, config, architecture))
    if "type_vocab_size" in config:
        _add_encoder_tokenizer(writer, folder)
        writer.add_token_type_count(config["type_vocab_size"])
        numbers |= {"attention.layer_norm_epsilon": 1e-12, "attention.causal": False}
        numbers |= {"rope.freq_base": 1e3} if config["model_type"] == "nomic_bert" else {}
    else:
        ggufs.add_tokenizer(writer, tiny.write_text_files(path.parent), 301)
        tensors["token_embd.weight"] = np.pad(tensors["token_embd.weight"], [(0, 141), (0, 0)])
        numbers |= {"attention.layer_norm_rms_epsilon": 1e-6, "attention.head_count_kv": 1}
    if config["model_type"] == "gemma3_text":
        numbers |= {"attention.sliding_window": 40, "attention.sliding_window_pattern": 2}
        numbers |= {"rope.freq_base": 1e6, "dense_2_feat_in": 32, "dense_2_feat_out": 64}
    if (pooling := folder / "1_Pooling/config.json").exists():
        numbers["pooling_type"] = _POOLING_TYPES[json.loads(pooling.read_text())["pooling_mode"]]
    for tensor, values in tensors.items():
        writer.add_tensor(tensor, values)
    ggufs.finish(writer, numbers | dict(keys))
    return path
