"""Spells the text that a grammar forces, in the tokens that the model would expect."""

import re
from itertools import pairwise

from laneway_abi.processes.plans import Spellings

_WORD = re.compile(r".{1,64}?(?= [^ ]|\Z)|.{64}", re.DOTALL)  # merging is quadratic, so it is short


class ForcedTextTokenizer:
    """A worker has no tokenizer. But ids follow the order in which a vocabulary's tokens were
    learnt, so merging the neighbours with the lowest id first is very nearly what it would do.

    The attributes are those that llguidance asks of a tokenizer.
    """

    bos_token_id = None

    def __init__(self, spellings: Spellings, vocabulary: int) -> None:
        table = (spellings.token_bytes + [b""] * vocabulary)[:vocabulary]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(table)]
        self.special_token_ids = [token for token, piece in enumerate(table) if not piece]
        self.eos_token_id = spellings.eos_tokens[0]
        self._ids = {piece: token for token, piece in enumerate(table)}  # a byte's fallback loses
        whole = sorted((table[t].decode(errors="replace") for t in spellings.whole_tokens), key=len)
        self._whole = re.compile(f"({'|'.join(map(re.escape, whole[::-1])) or '(?!)'})")

    def __call__(self, text: bytes) -> list[int]:
        pieces = []
        for index, part in enumerate(self._whole.split(text.decode())):
            if index % 2:
                pieces.append(part.encode())
            else:
                pieces += [piece for word in _WORD.findall(part) for piece in self._merge(word)]
        return [self._ids[piece] for piece in pieces if piece in self._ids]

    def _merge(self, word: str) -> list[bytes]:
        pieces: list[bytes] = []
        for character in map(str.encode, word):
            pieces += [character] if character in self._ids else [bytes([b]) for b in character]
        while pairs := [
            (self._ids[a + b], at)
            for at, (a, b) in enumerate(pairwise(pieces))
            if a + b in self._ids
        ]:
            _, at = min(pairs)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return pieces
