"""A table of each token's bytes lets the daemon stream a reply without a tokenizer."""

import json
import re

from tokenizers import CompiledTokenizer, Tokenizer

from laneway_abi.errors import Unavailable

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[int, int]:
    """Map the code points that a byte-level tokenizer writes for invisible bytes to those bytes.

    Visible Latin-1 characters stand for their own byte, and U+0100 onwards for the rest.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)) - set(visible))
    return {256 + index: byte for index, byte in enumerate(hidden)}


def token_bytes(tokenizer: Tokenizer, compiled: CompiledTokenizer) -> list[bytes]:
    """Return the bytes of each token of a tokenizer.json by id, empty for a control token.

    Raise Unavailable if the tokenizer is neither byte-level nor SentencePiece.
    """
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": None}
    steps = {step["type"] for step in decoder.get("decoders", [decoder])}
    if not steps & {"ByteLevel", "ByteFallback", "Metaspace", "Replace"}:
        raise Unavailable(
            "tokenizer.json is neither byte-level nor SentencePiece, so it is not supported"
        )
    alphabet = _byte_level_alphabet()

    def spell(piece: str) -> bytes:
        """Return the bytes that an entry of the vocabulary stands for."""
        if "ByteLevel" in steps:
            return piece.translate(alphabet).encode("latin-1", "replace")
        if "ByteFallback" in steps and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    vocabulary = compiled.get_vocab()
    table = [b""] * (max(vocabulary.values()) + 1)
    for piece, token in vocabulary.items():
        table[token] = spell(piece)
    for token, added in compiled.added_tokens.items():
        if added.special:
            table[token] = b""
        elif "ByteLevel" in steps:
            table[token] = added.content.encode()
    return table
