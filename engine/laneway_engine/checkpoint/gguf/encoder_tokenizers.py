"""An encoder's GGUF has a WordPiece or a unigram tokenizer, which can also join a pair of texts."""

from collections.abc import Mapping
from typing import Any

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    piece_normalizers,
    pre_tokenizers,
    processors,
)

from laneway_engine.checkpoint.gguf.tokenizer_kind import TokenizerKind
from laneway_engine.checkpoint.gguf.vocabulary import GgufTokens, TokenType, read_key
from laneway_engine.contract import LoadError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_LONGEST_WORD = 100  # in characters; BERT takes a longer one for an unknown token


def word_piece(metadata: Mapping[str, Any], tokens: GgufTokens) -> Tokenizer:
    """Return BERT's tokenizer. A GGUF marks the start of a word, and BERT marks the rest of one."""
    pieces = [
        text if kind != TokenType.NORMAL else text[1:] if text.startswith(SPACE) else f"##{text}"
        for text, kind in zip(tokens.texts, tokens.types, strict=True)
    ]
    first, last = _marker(tokens, "cls", "bos"), _marker(tokens, "seperator", "eos")
    unknown = tokens.read_id(["unknown"], tokens.ids.get("[UNK]"))
    if unknown is None:
        raise LoadError("the GGUF's WordPiece tokenizer has no unknown_token_id")
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(
        models.WordPiece(ids, unk_token=pieces[unknown], max_input_chars_per_word=_LONGEST_WORD)
    )
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=read_key(metadata, "tokenizer.ggml.normalizer.lowercase", bool) is not False,
        strip_accents=read_key(metadata, "tokenizer.ggml.normalizer.strip_accents", bool),
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
    )
    single: list[Any] = [first, {"seq": "A"}, last]
    second = [{"seq": "B", "type_id": 1}, last | {"type_id": 1}]
    tokenizer.post_processor = processors.TemplateProcessing(single, [*single, *second])
    return tokenizer


def unigram(metadata: Mapping[str, Any], kind: TokenizerKind, tokens: GgufTokens) -> Tokenizer:
    """Return XLM-RoBERTa's tokenizer."""
    unknown = tokens.read_id(["unknown"], next(iter(tokens.of_types(TokenType.UNKNOWN)), None))
    scored = list(zip(tokens.texts, tokens.read_scores(), strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, unknown))
    if rules := read_key(metadata, "tokenizer.ggml.precompiled_charsmap", list[int]):
        tokenizer.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in rules))
    squeezes = read_key(metadata, "tokenizer.ggml.remove_extra_whitespaces", bool) is not False
    tokenizer.piece_normalizer = piece_normalizers.Metaspace(
        prepend="always" if kind.add_space_prefix else "never",
        whitespace_match="any_unicode" if squeezes else "only_space",
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(SPACE, "merged_with_next")
    tokenizer.decoder = decoders.Metaspace()
    first, last = _marker(tokens, "cls", "bos"), _marker(tokens, "eos")
    single: list[Any] = [first, {"seq": "A"}, last]
    second = [last, {"seq": "B"}, last]
    tokenizer.post_processor = processors.TemplateProcessing(single, [*single, *second])
    return tokenizer


def _marker(tokens: GgufTokens, *roles: str) -> dict[str, Any]:
    """Return the post-processor's entry for the first of these roles that has a token."""
    usual = tokens.bos if "bos" in roles else tokens.eos
    if (token := tokens.read_id(roles, usual)) is None:
        raise LoadError(f"the GGUF's tokenizer must add a token, but has no {roles[-1]}_token_id")
    return {"ids": [token]}
