"""One owner's conversations, within one transaction. No query here can reach another's."""

import secrets
import sqlite3
from typing import NamedTuple

import msgspec

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Finished
from laneway_abi.protocol.requests import Message, Ticket


class StoredTurn(msgspec.Struct, frozen=True):
    """Spelt as on the socket, so it stays readable for as long as that protocol is served."""

    ticket: Ticket  # without its prompt
    finished: Finished  # with the whole reply as its last chunk


class _Row(NamedTuple):
    id: int
    system: str | None
    revision: int
    fork_id: str | None


def changed_error(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"the conversation {name!r} changed during this turn, which was not stored; send it again"
    )


class Conversations:
    def __init__(self, connection: sqlite3.Connection, owner: str) -> None:
        self._run = connection.execute
        self._owner = owner

    def names(self) -> list[str]:
        rows = self._run(
            "SELECT name FROM conversations WHERE owner = ? ORDER BY name", [self._owner]
        )
        return [name for (name,) in rows]

    def open(self, name: str, system: str | None) -> None:
        """A system prompt of None leaves the stored one as it is."""
        if not (row := self._find(name)):
            self._create(name, system, None)
        elif system not in (None, row.system):
            self._run("UPDATE conversations SET system = ? WHERE id = ?", [system, row.id])
            self._touch(row)

    def history(self, name: str) -> list[Message]:
        row = self._require(name)
        rows = self._run(
            "SELECT role, content FROM messages WHERE conversation = ? ORDER BY id", [row.id]
        )
        opening = [Message("system", row.system)] if row.system else []
        return [*opening, *(Message(*message) for message in rows)]

    def before_turn(self, name: str, turn_id: str) -> tuple[StoredTurn | None, list[Message], int]:
        """The turn if it is stored already, the history, and the history's revision."""
        row = self._require(name)
        found = self._run(
            "SELECT result FROM messages WHERE conversation = ? AND turn_id = ?", [row.id, turn_id]
        )
        stored = next((msgspec.json.decode(result, type=StoredTurn) for (result,) in found), None)
        return stored, self.history(name), row.revision

    def add_turn(self, name: str, turn_id: str, message: str, turn: StoredTurn) -> None:
        row = self._find(name)
        if not row or row.revision != turn.ticket.revision:
            raise changed_error(name)
        insert = (
            "INSERT INTO messages (conversation, role, content, turn_id, result) "
            "VALUES (?, ?, ?, ?, ?)"
        )
        result = msgspec.json.encode(turn).decode()
        self._run(insert, [row.id, "user", message, None, None])
        self._run(insert, [row.id, "assistant", turn.finished.last.text, turn_id, result])
        self._touch(row)

    def fork(self, name: str, target: str, fork_id: str) -> None:
        if existing := self._find(target):
            if existing.fork_id != fork_id:
                raise InvalidRequest(
                    f"there is already a conversation {target!r}; delete it or pick another name"
                )
            return
        source = self._require(name)
        self._run(
            "INSERT INTO messages (conversation, role, content) "
            "SELECT ?, role, content FROM messages WHERE conversation = ? ORDER BY id",
            [self._create(target, source.system, fork_id), source.id],
        )

    def clear(self, name: str) -> None:
        row = self._require(name)
        self._run("DELETE FROM messages WHERE conversation = ?", [row.id])
        self._touch(row)

    def delete(self, name: str) -> None:
        self._run("DELETE FROM conversations WHERE owner = ? AND name = ?", [self._owner, name])

    def _find(self, name: str) -> _Row | None:
        query = (
            "SELECT id, system, revision, fork_id FROM conversations WHERE owner = ? AND name = ?"
        )
        row = self._run(query, [self._owner, name]).fetchone()
        return _Row(*row) if row else None

    def _require(self, name: str) -> _Row:
        if not (row := self._find(name)):
            raise InvalidRequest(f"there is no conversation {name!r}; open it first")
        return row

    def _create(self, name: str, system: str | None, fork_id: str | None) -> int | None:
        insert = (
            "INSERT INTO conversations (owner, name, system, revision, fork_id) "
            "VALUES (?, ?, ?, ?, ?)"
        )
        revision = secrets.randbits(63)
        return self._run(insert, [self._owner, name, system, revision, fork_id]).lastrowid

    def _touch(self, row: _Row) -> None:
        self._run(
            "UPDATE conversations SET revision = ? WHERE id = ?", [secrets.randbits(63), row.id]
        )
