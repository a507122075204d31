"""A table of each token's bytes lets the daemon stream a reply without a tokenizer."""

import json
import re

from tokenizers import CompiledTokenizer, Tokenizer

from laneway_abi.byte_level import BYTE_LEVEL_ALPHABET
from laneway_abi.errors import Unavailable

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def decoder_steps(tokenizer: Tokenizer) -> set[str]:
    """Return the types of the steps in a tokenizer's decoder, such as "ByteLevel"."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": ""}
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def token_bytes(tokenizer: Tokenizer, compiled: CompiledTokenizer) -> list[bytes]:
    """Return the bytes of each token of a tokenizer.json by id, empty for a control token.

    Raise Unavailable if the tokenizer is not byte-level, SentencePiece or WordPiece.
    """
    steps = decoder_steps(tokenizer)
    if not steps & {"ByteLevel", "ByteFallback", "Metaspace", "Replace", "WordPiece"}:
        raise Unavailable(
            "tokenizer.json is not byte-level, SentencePiece or WordPiece, so it is not supported"
        )
    alphabet = {ord(character): byte for byte, character in enumerate(BYTE_LEVEL_ALPHABET)}

    def spell(piece: str) -> bytes:
        """Return the bytes that an entry of the vocabulary stands for."""
        if "ByteLevel" in steps:
            return piece.translate(alphabet).encode("latin-1", "replace")
        if "WordPiece" in steps:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if "ByteFallback" in steps and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    vocabulary = compiled.get_vocab()
    table = [b""] * (max(vocabulary.values()) + 1)
    for piece, token in vocabulary.items():
        table[token] = spell(piece)
    for token, spelt in enumerate(table):
        if not spelt:  # get_vocab leaves out a token if an added one stands for the same bytes
            table[token] = spell(compiled.id_to_token(token) or "")
    for token, added in compiled.added_tokens.items():
        if added.special:
            table[token] = b""
        elif "ByteLevel" in steps:
            table[token] = added.content.encode()
    return table
