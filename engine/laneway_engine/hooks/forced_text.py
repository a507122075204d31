"""Text that a grammar forces is split into the tokens that the model would expect."""

import re
from itertools import pairwise

from laneway_abi.processes.plans import Spellings

_WORD = re.compile(r".{1,64}?(?= [^ ]|\Z)|.{64}", re.DOTALL)  # short, as merging is quadratic


class ForcedTextTokenizer:
    """This approximates the model's tokenizer, for llguidance to split text that a grammar forces.

    A worker has no real tokenizer. But ids follow the order in which tokens were learnt, so merging
    the neighbours with the lowest id first gives very nearly the same tokens. The attributes are
    those that llguidance asks of a tokenizer.
    """

    bos_token_id = None

    def __init__(self, spellings: Spellings, vocabulary: int) -> None:
        table = (spellings.token_bytes + [b""] * vocabulary)[:vocabulary]
        self.tokens = [piece or b"<[%d]>" % token for token, piece in enumerate(table)]
        self.special_token_ids = [token for token, piece in enumerate(table) if not piece]
        self.eos_token_id = spellings.eos_tokens[0]
        # Of two tokens with the same bytes the later wins, so a byte-fallback token loses.
        self._ids = {piece: token for token, piece in enumerate(table)}
        whole = sorted((table[t].decode(errors="replace") for t in spellings.whole_tokens), key=len)
        self._whole = re.compile(f"({'|'.join(map(re.escape, whole[::-1])) or '(?!)'})")

    def __call__(self, text: bytes) -> list[int]:
        """Return the token ids for UTF-8 text. Tokens such as <tool_call> are matched whole."""
        pieces = []
        for index, part in enumerate(self._whole.split(text.decode())):
            if index % 2:
                pieces.append(part.encode())
            else:
                pieces += [
                    piece for word in _WORD.findall(part) for piece in self._merge_pairs(word)
                ]
        return [self._ids[piece] for piece in pieces if piece in self._ids]

    def _merge_pairs(self, word: str) -> list[bytes]:
        """Split a word into tokens' bytes, merging neighbours in order of lowest token id."""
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
