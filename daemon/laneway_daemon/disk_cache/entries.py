"""An entry of the disk cache is one page or one state, and its file's name is its whole record.

So there is no index on disk that could be damaged, or disagree with the files.
"""

import hashlib
import re
import zlib
from dataclasses import dataclass, field

from laneway_abi.processes.copies import Piece
from laneway_daemon.scheduler.job import Tokens

NAME_BYTES = 20  # of a SHA-256, so that a file's name has room for the rest
NO_PARENT = bytes(NAME_BYTES)
ANYONE = "any"  # stands for all requests outside conversations, and is never removed
_MOST_USERS = 8
_BLOCK_BYTES = 4096
_NAME_IN_FOLDER_BYTES = 512
_HASH = f"([0-9a-f]{{{2 * NAME_BYTES}}})"
_RECORD = re.compile(rf"{_HASH}-{_HASH}-(page|state)([0-9]+)-([0-9]+)-([0-9a-z.]+)")


@dataclass(eq=False, slots=True)
class Entry:
    """This is the record of one piece. It is of use only with its `parent`, the page before it."""

    piece: Piece
    parent: bytes  # or NO_PARENT
    size_bytes: int = 0  # on disk
    weight: int = 0  # of the highest priority that it has served
    used_s: float = 0.0  # on the wall clock, since it must outlast a restart
    users: frozenset[str] = frozenset()  # conversations' tags, or ANYONE
    is_written: bool = False
    children: dict["Entry", None] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        """Return the name that its file should have."""
        piece, users = self.piece, ".".join(sorted(self.users))
        kind = "state" if piece.is_state else "page"
        hashes = f"{piece.name.hex()}-{self.parent.hex()}"
        return _with_checksum(f"{hashes}-{kind}{piece.length}-{self.weight}-{users}")

    @classmethod
    def from_file(cls, name: str, size_bytes: int, modified_s: float) -> "Entry | None":
        """Return the entry that a file stands for, or None if its name is not one of ours."""
        record = name.rpartition("-")[0]
        if not (parts := _RECORD.fullmatch(record)) or name != _with_checksum(record):
            return None
        piece = Piece(bytes.fromhex(parts[1]), int(parts[4]), parts[3] == "state")
        parent, users = bytes.fromhex(parts[2]), frozenset(parts[6].split("."))
        return cls(piece, parent, on_disk(size_bytes), int(parts[5]), modified_s, users, True)

    def use(self, user: str, weight: int, now_s: float) -> bool:
        """Record a use, and return whether that changes the file's name."""
        before = self.weight, self.users
        if ANYONE not in self.users and user not in self.users:
            is_common = user == ANYONE or len(self.users) == _MOST_USERS
            self.users = frozenset([ANYONE]) if is_common else self.users | {user}
        self.weight, self.used_s = max(self.weight, weight), now_s
        return before != (self.weight, self.users)

    def worth(self, now_s: float) -> float:
        """Return its score for eviction: its weight, over the minutes since its last use."""
        return self.weight / (1 + max(0.0, now_s - self.used_s) / 60)


def _with_checksum(record: str) -> str:
    """Return a record followed by its checksum, so that an altered name is not believed."""
    return f"{record}-{zlib.crc32(record.encode()):08x}"


def on_disk(size_bytes: int) -> int:
    """Return the room that a file of this size takes, with its name."""
    return size_bytes + -size_bytes % _BLOCK_BYTES + _NAME_IN_FOLDER_BYTES


def state_name(last_page: bytes, rest: Tokens) -> bytes:
    """Return the name of the state after some pages, given by the last one's hash, and `rest`."""
    return hashlib.sha256(b"state" + last_page + rest.tobytes()).digest()[:NAME_BYTES]


def conversation_tag(owner: str, name: str) -> str:
    """Return what stands for a stored conversation among an entry's users."""
    return hashlib.sha256(repr((owner, name)).encode()).hexdigest()[:14]
