"""These messages pass between a daemon and a worker's copier, which moves KV to and from files.

A file of the disk cache holds MAGIC, a piece's bytes, and then the XXH3-128 of its `Piece` and all
of that. So a file counts only as the piece for which it was written.
"""

from typing import Literal

from msgspec import Struct

MAGIC = b"LNWKV\0\0\1"  # its last byte is the format's version
CHECKSUM_BYTES = 16


class Piece(Struct, frozen=True, array_like=True):
    """A piece is the page of a sequence that ends at `length` tokens, or else its state there.

    A state includes the windowed layers' pages, and a last page that is not full.
    """

    name: bytes
    length: int
    is_state: bool = False


class Copy(Struct, frozen=True):
    """The daemon sends this with an open file for each piece, and the copier answers `Copied`.

    To be read into, a sequence must have had a `Reserve`.
    """

    way: Literal["read", "write"]
    sequence: int
    pieces: list[Piece]


class Copied(Struct, frozen=True):
    """This says how many of the pieces were copied, and what `problem` the next one's file had.

    If it stopped short without a problem, the sequence does not hold that piece at the moment.
    """

    count: int
    problem: str
    seconds: float
    cpu_seconds: float
