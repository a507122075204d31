"""A guest reads the vocabulary as a trie: a header, nodes in pre-order, descriptors, and bytes."""

import mmap
import struct
from array import array
from collections.abc import Sequence
from os.path import commonprefix

from laneway_engine.controllers.fault import ControllerFault

_HEADER = struct.Struct("<7I")
_MAGIC = 0x558B6FD3
_NO_TOKEN = 0xFFFFFF
_LENGTH_BITS, _OFFSET_BITS = 10, 22
_MOST_POPS = 0xFF


def build_trie(token_bytes: Sequence[bytes], eos_token: int) -> bytes:
    """Return a vocabulary as the serialised trie that `aici_host_token_trie` gives controllers.

    A token of 1024 bytes or more is stored as empty. Raise ControllerFault if the vocabulary is too
    large for the format.
    """
    pieces = [piece if len(piece) < 2**_LENGTH_BITS else b"" for piece in token_bytes]
    descriptors, offset = array("I"), 0
    for piece in pieces:
        if offset >= 2**_OFFSET_BITS:
            raise ControllerFault("this model's vocabulary is too large for the token trie")
        descriptors.append(offset << _LENGTH_BITS | len(piece))
        offset += len(piece)
    nodes = _encode_nodes({piece: token for token, piece in enumerate(pieces) if piece}).tobytes()
    sizes = _HEADER.size, len(nodes), 4 * len(pieces), offset
    header = _HEADER.pack(_MAGIC, *sizes, len(pieces), eos_token)
    return b"".join([header, nodes, descriptors.tobytes(), *pieces])


def _encode_nodes(tokens: dict[bytes, int]) -> "array[int]":
    """Return the trie's nodes in pre-order, as two words each.

    The first word holds the node's token and its byte. The second holds the size of its subtree,
    and how many levels a walk goes up after that subtree.
    """
    words = array("I", [_NO_TOKEN << 8 | 0xFF, 0])
    path: list[int] = []  # the open nodes below the root
    previous = b""
    for piece in [*sorted(tokens), b""]:
        shared = len(commonprefix([previous, piece]))  # noqa: RUF071  (bytes, and not paths)
        for pops, node in enumerate(path[shared:], 1):  # all but the first are last children
            words[2 * node + 1] = (len(words) // 2 - node) << 8 | min(pops, _MOST_POPS)
        del path[shared:]
        for byte in piece[shared:]:
            path.append(len(words) // 2)
            words.extend((_NO_TOKEN << 8 | byte, 0))
        if piece:
            words[-2] = tokens[piece] << 8 | piece[-1]
        previous = piece
    words[1] = len(words) // 2 << 8
    return words


class Trie:
    """This reads the vocabulary trie that `build_trie` serialised, without copying it.

    `Host` gives controllers its bytes, `blob`, and uses it to tokenize text that is not valid
    UTF-8.
    """

    def __init__(self, blob: bytes | mmap.mmap) -> None:
        self.blob = blob
        _, start, size, _, _, self.vocabulary, self.eos_token = _HEADER.unpack_from(blob)
        self._words = memoryview(blob)[start : start + size].cast("I")

    def tokenize_greedily(self, data: bytes) -> list[int]:
        """Split bytes into tokens by longest match. A byte that starts no token is skipped."""
        tokens, start = [], 0
        while start < len(data):
            node, found, end = 0, _NO_TOKEN, start + 1
            for at in range(start, len(data)):
                if not (node := self._find_child(node, data[at])):
                    break
                if (token := self._words[2 * node] >> 8) != _NO_TOKEN:
                    found, end = token, at + 1
            tokens += [] if found == _NO_TOKEN else [found]
            start = end
        return tokens

    def _find_child(self, node: int, byte: int) -> int:
        """Return the index of a node's child for this byte, or 0 if it has none."""
        child, end = node + 1, node + (self._words[2 * node + 1] >> 8)
        while child < end and self._words[2 * child] & 0xFF != byte:
            child += self._words[2 * child + 1] >> 8
        return child if child < end else 0
