"""The responses of OpenAI's Responses API are kept for a while, each for the key that made it."""

import asyncio
import logging
import os
import sqlite3
import time
from pathlib import Path
from typing import Any

import msgspec
import zstandard
from msgspec import Struct

from laneway_daemon.store.database import Database, StoreFormat

log = logging.getLogger("laneway")

_FORMAT = StoreFormat(
    "store of responses",
    b"LNWR",
    1,
    (
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            owner TEXT NOT NULL,
            created_s REAL NOT NULL,
            size INTEGER NOT NULL,
            content BLOB NOT NULL -- a StoredResponse, as JSON under zstd
        )""",
        "CREATE INDEX by_owner ON responses (owner, created_s, size)",
        "CREATE INDEX by_age ON responses (created_s)",
    ),
    ("auto_vacuum = FULL", "secure_delete = ON"),
)
_ROW_BYTES = 256  # about what a row and its indexes take besides its content
_SWEEP_EVERY_S = 3600.0


class StoredResponse(Struct):
    """This is a response as it was sent, with all the input items that it answers."""

    response: dict[str, Any]
    input: list[dict[str, Any]]


class ResponseStore:
    """This keeps each owner's newest responses, up to an age and a total size.

    A response holds its whole history, so it outlasts those that it follows.
    """

    def __init__(self, state_dir: Path, *, longest_s: float, most_bytes: int) -> None:
        self._path, self._longest_s, self._most_bytes = (
            state_dir / "responses.sqlite3",
            longest_s,
            most_bytes,
        )
        self._database = Database(self._path, _FORMAT)
        self._sweeping = asyncio.get_running_loop().call_soon(self._sweep)

    @property
    def is_on(self) -> bool:
        """Return whether anything is stored."""
        return self._most_bytes > 0

    def put(self, owner: str, stored: StoredResponse) -> None:
        """Store a response in the background. Any later `get` finds it, unless that has failed."""

        def insert(db: sqlite3.Connection) -> None:
            content = zstandard.compress(msgspec.json.encode(stored))
            row = (stored.response["id"], owner, time.time(), len(content) + _ROW_BYTES, content)
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?)", row)
            ((excess,),) = db.execute(
                "SELECT sum(size) - ? FROM responses WHERE owner = ?", (self._most_bytes, owner)
            )
            while excess > 0:
                ((oldest, size),) = db.execute(
                    "SELECT rowid, size FROM responses WHERE owner = ? ORDER BY created_s LIMIT 1",
                    (owner,),
                )
                db.execute("DELETE FROM responses WHERE rowid = ?", (oldest,))
                excess -= size

        self._database.write(insert).add_done_callback(_log_failure)

    async def get(self, owner: str, response_id: str) -> StoredResponse | None:
        """Return one of an owner's responses, or None if it is not stored."""

        def select(db: sqlite3.Connection) -> StoredResponse | None:
            row = db.execute(
                "SELECT content FROM responses WHERE id = ? AND owner = ? AND created_s > ?",
                (response_id, owner, time.time() - self._longest_s),
            ).fetchone()
            try:
                return row and msgspec.json.decode(
                    zstandard.decompress(row[0]), type=StoredResponse
                )
            except zstandard.ZstdError as error:
                raise sqlite3.DatabaseError(str(error)) from None

        return await self._database.read(select)

    async def delete(self, owner: str, response_id: str) -> bool:
        """Delete one of an owner's responses, and return whether it was there."""
        statement = "DELETE FROM responses WHERE id = ? AND owner = ? AND created_s > ?"
        values = (response_id, owner, time.time() - self._longest_s)
        return await self._database.write(lambda db: db.execute(statement, values).rowcount > 0)

    async def close(self) -> None:
        """Close the file, once the responses that are queued have been stored."""
        self._sweeping.cancel()
        await self._database.close()

    def _sweep(self) -> None:
        """Delete the responses that are too old, now and again later."""
        if os.path.isfile(self._path):  # noqa: PTH113  (Path may raise)
            before = (time.time() - self._longest_s if self.is_on else float("inf"),)
            statement = "DELETE FROM responses WHERE created_s <= ?"
            swept = self._database.write(lambda db: db.execute(statement, before).rowcount)
            swept.add_done_callback(_log_failure)
        every_s = max(1.0, min(_SWEEP_EVERY_S, self._longest_s))
        self._sweeping = asyncio.get_running_loop().call_later(every_s, self._sweep)


def _log_failure(done: asyncio.Future[Any]) -> None:
    """Log why work that nobody waits for has failed."""
    if error := done.exception():
        log.error("%s", error)
