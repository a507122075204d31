"""Each store is one SQLite file. The format of the conversations' is defined here."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from laneway_abi.errors import Unavailable


class StoreFormat(NamedTuple):
    """This describes one kind of SQLite file."""

    title: str  # for messages
    application: bytes  # four bytes that tell it from other programs' files
    version: int
    schema: tuple[str, ...]
    pragmas: tuple[str, ...]


FORMAT_VERSION = 1
_SCHEMA = (
    """CREATE TABLE conversations (
        id INTEGER PRIMARY KEY,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        system TEXT,
        revision INTEGER NOT NULL, -- random, and drawn again at every change
        fork_id TEXT,              -- of the request that made it, so that a repeat does nothing
        UNIQUE (owner, name)
    )""",
    """CREATE TABLE messages (
        id INTEGER PRIMARY KEY,    -- gives the order
        conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
        role TEXT NOT NULL,
        content TEXT NOT NULL,
        turn_id TEXT,              -- on a reply: the client's id for the turn,
        result TEXT,               -- and as JSON, what a repeat of it is told
        UNIQUE (conversation, turn_id)
    )""",
)
CONVERSATIONS = StoreFormat(
    "conversation store",
    b"LNWY",
    FORMAT_VERSION,
    _SCHEMA,
    ("foreign_keys = ON", "synchronous = EXTRA", "secure_delete = ON"),
)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]


class Database:
    """This runs transactions on a SQLite file, on a thread of its own.

    The file is opened on first use, so a daemon with a damaged one still serves all else. It keeps
    SQLite's rollback journal, with which a full disk can still be read.
    """

    def __init__(self, path: Path, kind: StoreFormat = CONVERSATIONS) -> None:
        self._path, self._kind = path, kind
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None

    async def read(self, work: Work[T]) -> T:
        """Run `work` in a transaction that only reads, and return its result."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN", work))

    def write(self, work: Work[T]) -> asyncio.Future[T]:
        """Queue `work` now for a transaction that holds the write lock, and return its future."""
        return asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN IMMEDIATE", work))

    async def close(self) -> None:
        """Close the file, once the transactions that are already queued have run."""
        await asyncio.wrap_future(self._thread.submit(self._disconnect))

    def _transact(self, begin: str, work: Work[T]) -> T:
        """Run `work` in a transaction that the SQL `begin` opens, and return its result.

        On a SQLite, file or decoding error, close the connection and raise Unavailable.
        """
        try:
            with self._connection or self._connect() as connection:
                connection.execute(begin)
                return work(connection)
        except (sqlite3.Error, OSError, msgspec.MsgspecError) as error:
            self._disconnect()
            raise Unavailable(
                f"the {self._kind.title} {self._path} cannot be used: {error}. "
                f"Nothing in it was changed; {_advice(error)}"
            ) from None

    def _connect(self) -> sqlite3.Connection:
        """Open the SQLite file, create its tables if it is new, and return the connection.

        Raise if it is another program's database, or its format has another version.
        """
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600))
        self._connection = connection = sqlite3.connect(self._path, isolation_level=None)
        kind, own_id = self._kind, int.from_bytes(self._kind.application, "big")
        for pragma in kind.pragmas:
            connection.execute(f"PRAGMA {pragma}")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                marks = (
                    f"PRAGMA application_id = {own_id}",
                    f"PRAGMA user_version = {kind.version}",
                )
                for statement in (*kind.schema, *marks):
                    connection.execute(statement)
            ((application, version),) = connection.execute(
                "SELECT * FROM pragma_application_id, pragma_user_version"
            )
        if application != own_id:
            raise sqlite3.DatabaseError("it is another program's database")
        if version != kind.version:
            self._disconnect()
            raise Unavailable(
                f"the {kind.title} {self._path} has format {version}, and this release reads "
                f"{kind.version}; upgrade Laneway"
            )
        return connection

    def _disconnect(self) -> None:
        """Close the connection, if it is open. The next transaction opens it again."""
        if self._connection:
            self._connection.close()
            self._connection = None


def _advice(error: Exception) -> str:
    """Return advice for the operator on a database that is locked, corrupt or full."""
    kind = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return "another program holds it, so try again"
    if kind in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) and not isinstance(error, OSError):
        return "restore it from a backup, or move it aside"
    return "check the disk's free space and the file's permissions"
