"""A GGUF's metadata says which kind of tokenizer it has, and the native engine never guesses."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from laneway_engine.checkpoint.gguf.pre_tokenizers import (
    GEMMA4,
    PRE_TOKENIZERS,
    SENTENCEPIECE,
    PreTokenizer,
)
from laneway_engine.checkpoint.gguf.vocabulary import read_key
from laneway_engine.contract import Unsupported

_LLAMA3_TOKENS = 128000  # before its special tokens, which fine-tunes rename
_LLAMA3_SHA256 = "8dd8b994f25dc533e90df9906b38f5729193ae5b07a383cb23058e0e0960dc10"
_SAMPLED_SCORES = 1000
_ENCODER_MARKERS = {
    "bert": PreTokenizer((), default_bos=101, default_eos=102),
    "t5": PreTokenizer((), default_bos=0, default_eos=2),
}


class TokenizerKind(NamedTuple):
    """This says how a GGUF's tokens are applied to text."""

    # "gpt2" is byte-level BPE, "llama" SentencePiece's BPE, "gemma4" BPE on characters, "bert"
    # WordPiece, and "t5" SentencePiece's unigram model.
    model: str
    pre_tokenizer: PreTokenizer
    add_bos: bool
    add_eos: bool
    add_space_prefix: bool = False  # before the text, and again after each special token


def read_kind(metadata: Mapping[str, Any]) -> TokenizerKind:
    """Return the kind of a GGUF's tokenizer, without going through its vocabulary.

    Raise Unsupported if the native engine lacks it, and LoadError if a key is ill-typed.
    """

    def flag(name: str, default: bool) -> bool:
        """Return one of the tokenizer's switches."""
        stated = read_key(metadata, f"tokenizer.ggml.{name}", bool)
        return default if stated is None else stated

    model = read_key(metadata, "tokenizer.ggml.model", str)
    name = read_key(metadata, "tokenizer.ggml.pre", str)
    architecture = read_key(metadata, "general.architecture", str) or ""
    add_eos = flag("add_eos_token", False)
    scheme = read_key(metadata, "tokenizer.ggml.metaspace.prepend_scheme", str)
    if model != "llama" and scheme not in (None, "never"):
        raise Unsupported(f"a tokenizer with the prepend_scheme {scheme!r:.80} is not supported")
    # Ollama's converter labels Gemma 4's tokenizer as SentencePiece.
    if model == "gemma4" or (model == "llama" and "gemma4" in (name, architecture)):
        return TokenizerKind("gemma4", GEMMA4, add_bos=True, add_eos=add_eos)  # whatever it says
    if model == "llama":
        _check_scores(metadata)
        # No Gemma takes a leading space, but Ollama's converter leaves that unsaid.
        prefix = flag("add_space_prefix", not architecture.startswith("gemma"))
        add_bos = flag("add_bos_token", SENTENCEPIECE.add_bos)
        return TokenizerKind(model, SENTENCEPIECE, add_bos, add_eos, prefix)
    if model == "gpt2":
        named = _find_pre_tokenizer(metadata, name)
        return TokenizerKind(model, named, flag("add_bos_token", named.add_bos), add_eos)
    if model in ("bert", "t5") and architecture in ("bert", "nomic-bert"):
        # An encoder's text always lies between two markers, whatever the file says.
        prefix = flag("add_space_prefix", True)
        return TokenizerKind(model, _ENCODER_MARKERS[model], True, True, prefix)
    if model is None:
        raise Unsupported("the GGUF has no tokenizer (tokenizer.ggml.model)")
    raise Unsupported(f"the tokenizer model {model[:80]!r} is not supported")


def _find_pre_tokenizer(metadata: Mapping[str, Any], name: str | None) -> PreTokenizer:
    """Return the pre-tokenizer of a byte-level vocabulary, or raise Unsupported."""
    if name in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[name]
    if name and name != "default":
        raise Unsupported(f"the pre-tokenizer {name[:80]!r} is not supported")
    if _has_llama3_vocabulary(metadata):  # its first files are older than the key
        return PRE_TOKENIZERS["llama-bpe"]
    raise Unsupported(
        f"the GGUF names no pre-tokenizer (tokenizer.ggml.pre is {name or 'missing'})"
    )


def _has_llama3_vocabulary(metadata: Mapping[str, Any]) -> bool:
    """Return whether every ordinary token is Llama 3's, with the same id."""
    tokens = read_key(metadata, "tokenizer.ggml.tokens", list[str]) or []
    listed = "\n".join(tokens[:_LLAMA3_TOKENS]).encode(errors="replace")
    return hashlib.sha256(listed).hexdigest() == _LLAMA3_SHA256


def _check_scores(metadata: Mapping[str, Any]) -> None:
    """Raise Unsupported if a sample of a SentencePiece vocabulary's scores are all the same.

    A file has such scores if it was converted without its tokenizer.model. llama.cpp then merges
    from left to right, which no order of merges can express.
    """
    key = "tokenizer.ggml.scores"
    scores = metadata.get(key, [])
    if isinstance(scores, list):
        scores = scores[:: len(scores) // _SAMPLED_SCORES + 1]
    if len(set(read_key({key: scores}, key, list[float]) or [])) < 2:
        raise Unsupported(f"a SentencePiece tokenizer without scores ({key}) is not supported")
