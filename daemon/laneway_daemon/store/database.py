"""The store is one SQLite file, whose format is defined here."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from laneway_abi.errors import Unavailable

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"LNWY", "big")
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
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]


class Database:
    """This runs transactions on the SQLite file of conversations, on a thread of its own.

    The file is opened on first use, so a daemon with a damaged one still serves all else. It keeps
    SQLite's rollback journal, with which a full disk can still be read.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None

    async def read(self, work: Work[T]) -> T:
        """Run `work` in a transaction that only reads, and return its result."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, "BEGIN", work))

    async def write(self, work: Work[T]) -> T:
        """Run `work` in a transaction that holds the write lock, and return its result."""
        return await asyncio.wrap_future(
            self._thread.submit(self._transact, "BEGIN IMMEDIATE", work)
        )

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
                f"the conversation store {self._path} cannot be used: {error}. "
                f"Nothing in it was changed; {_advice(error)}"
            ) from None

    def _connect(self) -> sqlite3.Connection:
        """Open the SQLite file, create its tables if it is new, and return the connection.

        Raise if it is another program's database, or its format is not `FORMAT_VERSION`.
        """
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600))
        self._connection = connection = sqlite3.connect(self._path, isolation_level=None)
        for pragma in ("foreign_keys = ON", "synchronous = EXTRA", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA:
                    connection.execute(statement)
            ((application, version),) = connection.execute(
                "SELECT * FROM pragma_application_id, pragma_user_version"
            )
        if application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if version != FORMAT_VERSION:
            self._disconnect()
            raise Unavailable(
                f"the conversation store {self._path} has format {version}, and this release reads "
                f"{FORMAT_VERSION}; upgrade Laneway"
            )
        return connection

    def _disconnect(self) -> None:
        """Close the connection, if it is open. The next transaction opens it again."""
        if self._connection:
            self._connection.close()
            self._connection = None


def _advice(error: Exception) -> str:
    """Return advice for the operator on a conversation database that is locked, corrupt or full."""
    kind = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return "another program holds it, so try again"
    if kind in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) and not isinstance(error, OSError):
        return "restore it from a backup, or move it aside"
    return "check the disk's free space and the file's permissions"
