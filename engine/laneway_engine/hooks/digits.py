"""A JSON Schema lets a number go on for ever, and a small model may do just that."""

import re
from collections.abc import Sequence

import numpy as np

from laneway_engine.sampling.logits import Mask

MOST_DIGITS = 20  # in a row, as in the largest integer of 64 bits
_FULL = re.compile(rb"(\d{%d}|\d[eE][-+]?\d\d)\Z" % MOST_DIGITS)
_TEXT = {b"a", b'"', b"'"}
_ENDS = {b",", b"}", b"]", b")", b"\n", b"<", b""}  # the last is a control token, such as EOS


class DigitLimit:
    """This takes the digits out of a grammar's mask once a number has had enough of them.

    Digits are in a number, and not in a string or in free text, if what ends a value may follow
    them, and no letter or quote may.
    """

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._of_text, self._of_ends = (
            [token for token, piece in enumerate(token_bytes) if piece in pieces]
            for pieces in (_TEXT, _ENDS)
        )
        others = [not piece[:1].isdigit() for piece in token_bytes]
        self._others = np.packbits(others, bitorder="little")

    def apply(self, mask: Mask, reply_end: Sequence[int]) -> Mask:
        """Return a mask without digits if that is due, and if it then allows any token at all."""
        if not _FULL.search(b"".join(self._token_bytes[token] for token in reply_end)):
            return mask
        if _allows_any(mask, self._of_text) or not _allows_any(mask, self._of_ends):
            return mask
        limited = np.frombuffer(mask, np.uint8, len(self._others)) & self._others
        return limited.tobytes() if limited.any() else mask


def _allows_any(mask: Mask, tokens: list[int]) -> bool:
    """Return whether a mask allows any of these tokens."""
    return any(mask[token // 8] >> token % 8 & 1 for token in tokens)
