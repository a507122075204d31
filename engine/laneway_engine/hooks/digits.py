"""A JSON Schema lets a number go on for ever, and a small model may do just that."""

import re
from collections.abc import Sequence

import numpy as np

from laneway_engine.sampling.logits import Mask

MOST_DIGITS = 20  # in a row, as in the largest integer of 64 bits
_FULL = re.compile(rb"(\d{%d}|\d[eE][-+]?\d\d)\Z" % MOST_DIGITS)


class DigitLimit:
    """This takes the digits out of a grammar's mask once a number has had enough of them.

    Digits are in a number, and not in a string or in free text, if no letter may follow them.
    """

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._letters = [token for token, piece in enumerate(token_bytes) if piece == b"a"]
        others = [not piece[:1].isdigit() for piece in token_bytes]
        self._others = np.packbits(others, bitorder="little")

    def apply(self, mask: Mask, reply_end: Sequence[int]) -> Mask:
        """Return a mask without digits if that is due, and if it then allows any token at all."""
        if not _FULL.search(b"".join(self._token_bytes[token] for token in reply_end)):
            return mask
        if any(mask[token // 8] >> token % 8 & 1 for token in self._letters):
            return mask
        limited = np.frombuffer(mask, np.uint8, len(self._others)) & self._others
        return limited.tobytes() if limited.any() else mask
