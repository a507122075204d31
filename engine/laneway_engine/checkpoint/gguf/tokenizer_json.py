"""The tokenizers library builds a tokenizer that gives llama.cpp's ids for a GGUF's tokens."""

from collections.abc import Mapping
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from laneway_abi.byte_level import BYTE_LEVEL_ALPHABET
from laneway_engine.checkpoint.gguf.encoder_tokenizers import SPACE, unigram, word_piece
from laneway_engine.checkpoint.gguf.merges import listed_merges, merges_from_scores
from laneway_engine.checkpoint.gguf.tokenizer_kind import TokenizerKind
from laneway_engine.checkpoint.gguf.vocabulary import ADDED_TYPES, GgufTokens, TokenType, read_key
from laneway_engine.contract import LoadError, Unsupported


def build_tokenizer(
    metadata: Mapping[str, Any], kind: TokenizerKind, tokens: GgufTokens
) -> Tokenizer:
    """Return the tokenizer of a GGUF, or raise LoadError if its metadata is inconsistent."""
    if kind.model == "bert":
        tokenizer = word_piece(metadata, tokens)
    elif kind.model == "t5":
        tokenizer = unigram(metadata, kind, tokens)
    else:
        tokenizer = _byte_pairs(metadata, kind, tokens)
    tokenizer.add_tokens(_added_tokens(metadata, tokens))
    return tokenizer


def _byte_pairs(metadata: Mapping[str, Any], kind: TokenizerKind, tokens: GgufTokens) -> Tokenizer:
    """Return a BPE tokenizer, on bytes or on characters, without its added tokens."""
    byte_level = kind.model == "gpt2"
    model = models.BPE(
        tokens.ids,
        merges_from_scores(tokens) if kind.model == "llama" else listed_merges(metadata, tokens),
        byte_level=byte_level,
        byte_fallback=not byte_level,
        ignore_merges=kind.pre_tokenizer.ignore_merges,
    )
    tokenizer = Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in kind.pre_tokenizer.patterns]
    if byte_level:
        _check_alphabet(tokens)
        splits += _split_at_missing_bytes(tokens)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        _escape_spaces(tokenizer, add_prefix=kind.add_space_prefix)
    if splits:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    before = [_token_to_add("bos", tokens.bos)] if kind.add_bos else []
    after = [_token_to_add("eos", tokens.eos)] if kind.add_eos else []
    tokenizer.post_processor = processors.TemplateProcessing([*before, {"seq": "A"}, *after])
    return tokenizer


def _check_alphabet(tokens: GgufTokens) -> None:
    """Raise Unsupported if an ordinary token of a byte-level vocabulary does not spell bytes.

    llama.cpp never gives such a token, whereas the library may take it for the one that does.
    """
    alphabet = set(BYTE_LEVEL_ALPHABET)
    for token in tokens.of_types(TokenType.NORMAL):
        if not alphabet.issuperset(text := tokens.texts[token]):
            raise Unsupported(f"the token {text[:80]!r} is not in the byte-level alphabet")


def _split_at_missing_bytes(tokens: GgufTokens) -> list[pre_tokenizers.Split]:
    """Return a split at the ASCII characters that have no token, if there are any.

    Such a character is dropped. The library would then merge its neighbours, unlike llama.cpp.
    """
    missing = [byte for byte in range(128) if BYTE_LEVEL_ALPHABET[byte] not in tokens.ids]
    listed = "".join(rf"\x{byte:02x}" for byte in missing)
    return [pre_tokenizers.Split(Regex(f"[{listed}]"), "removed")] if missing else []


def _escape_spaces(tokenizer: Tokenizer, *, add_prefix: bool) -> None:
    """Make a tokenizer write spaces as SentencePiece does, and perhaps put one before a text."""
    escape: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    restore = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix:
        escape.insert(0, normalizers.Prepend(SPACE))
        restore.append(decoders.Strip(" ", start=1))
    tokenizer.normalizer = normalizers.Sequence(escape)
    tokenizer.decoder = decoders.Sequence(restore)


def _added_tokens(metadata: Mapping[str, Any], tokens: GgufTokens) -> list[AddedToken]:
    """Return the tokens that are matched whole, before the rest of a text is cut into words."""
    # Phi-3's swallow the white space after them. A GGUF says so only by the model's name.
    name = (read_key(metadata, "general.name", str) or "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            tokens.texts[token],
            rstrip=is_phi3 and tokens.texts[token] not in ("<unk>", "<s>", "<|endoftext|>"),
            normalized=False,
            special=tokens.types[token] != TokenType.USER_DEFINED,
        )
        for token in tokens.of_types(*ADDED_TYPES)
    ]


def _token_to_add(name: str, token: int | None) -> dict[str, list[int]]:
    """Return the post-processor's entry for BOS or EOS, or raise LoadError if there is none."""
    if token is None:
        raise LoadError(f"the GGUF's tokenizer must add a token, but has no {name}_token_id")
    return {"ids": [token]}
