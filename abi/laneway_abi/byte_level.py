"""A byte-level tokenizer writes each byte as one visible character."""

_HIDDEN = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]

# The character of each byte. A visible one of Latin-1 is itself, and the rest start at U+0100.
BYTE_LEVEL_ALPHABET = "".join(
    chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)
)
