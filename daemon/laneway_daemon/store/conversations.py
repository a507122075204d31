"""These queries read and change one owner's conversations. None can reach another owner's."""

import secrets
import sqlite3
from typing import NamedTuple

import msgspec

from laneway_abi.errors import InvalidRequest
from laneway_abi.protocol.answers import Finished
from laneway_abi.protocol.requests import Message, Ticket


class StoredTurn(msgspec.Struct, frozen=True):
    """This is the ticket and last answer of a conversation's turn, stored as JSON with its reply.

    A client that repeats the turn's id is answered from it. It uses the socket protocol's types, so
    it stays readable for as long as that protocol is served.
    """

    ticket: Ticket  # without its prompt
    finished: Finished  # with the whole reply as its last chunk


class _Row(NamedTuple):
    """This is one record of the SQLite table `conversations`, without its owner and name."""

    id: int
    system: str | None
    revision: int
    fork_id: str | None


def changed_error(name: str) -> InvalidRequest:
    """Return the InvalidRequest for a turn whose conversation changed while it was generating."""
    return InvalidRequest(
        f"the conversation {name!r} changed during this turn, which was not stored; send it again"
    )


class Conversations:
    """This runs the SQL that reads and changes one owner's stored conversations.

    Make one inside a `Database.read` or `Database.write` transaction, from its connection.
    """

    def __init__(self, connection: sqlite3.Connection, owner: str) -> None:
        self._execute = connection.execute
        self._owner = owner

    def names(self) -> list[str]:
        """Return the names of the owner's conversations, sorted."""
        rows = self._execute(
            "SELECT name FROM conversations WHERE owner = ? ORDER BY name", [self._owner]
        )
        return [name for (name,) in rows]

    def open(self, name: str, system: str | None) -> None:
        """Create a conversation if it is new, and set its system prompt unless that is None."""
        if not (row := self._find(name)):
            self._create(name, system, None)
        elif system not in (None, row.system):
            self._execute("UPDATE conversations SET system = ? WHERE id = ?", [system, row.id])
            self._new_revision(row)

    def history(self, name: str) -> list[Message]:
        """Return a conversation's messages, starting with its system prompt if it has one."""
        row = self._require(name)
        rows = self._execute(
            "SELECT role, content FROM messages WHERE conversation = ? ORDER BY id", [row.id]
        )
        opening = [Message("system", row.system)] if row.system else []
        return [*opening, *(Message(*message) for message in rows)]

    def before_turn(self, name: str, turn_id: str) -> tuple[StoredTurn | None, list[Message], int]:
        """Return the `StoredTurn` for `turn_id` or None, the messages so far, and the revision.

        The revision is a random number that is replaced whenever the conversation changes.
        """
        row = self._require(name)
        found = self._execute(
            "SELECT result FROM messages WHERE conversation = ? AND turn_id = ?", [row.id, turn_id]
        )
        stored = next((msgspec.json.decode(result, type=StoredTurn) for (result,) in found), None)
        return stored, self.history(name), row.revision

    def add_turn(self, name: str, turn_id: str, message: str, turn: StoredTurn) -> None:
        """Append a user's message and the reply in `turn` to a conversation.

        Raise InvalidRequest if the conversation was changed or deleted since the turn's ticket was
        issued.
        """
        row = self._find(name)
        if not row or row.revision != turn.ticket.revision:
            raise changed_error(name)
        insert = (
            "INSERT INTO messages (conversation, role, content, turn_id, result) "
            "VALUES (?, ?, ?, ?, ?)"
        )
        result = msgspec.json.encode(turn).decode()
        self._execute(insert, [row.id, "user", message, None, None])
        self._execute(insert, [row.id, "assistant", turn.finished.last.text, turn_id, result])
        self._new_revision(row)

    def fork(self, name: str, target: str, fork_id: str) -> None:
        """Copy a conversation's system prompt and messages to a new one called `target`.

        A repeat with the same `fork_id` does nothing. Otherwise, raise InvalidRequest if `target`
        exists or `name` does not.
        """
        if existing := self._find(target):
            if existing.fork_id != fork_id:
                raise InvalidRequest(
                    f"there is already a conversation {target!r}; delete it or pick another name"
                )
            return
        source = self._require(name)
        self._execute(
            "INSERT INTO messages (conversation, role, content) "
            "SELECT ?, role, content FROM messages WHERE conversation = ? ORDER BY id",
            [self._create(target, source.system, fork_id), source.id],
        )

    def clear(self, name: str) -> None:
        """Delete a conversation's messages, and keep its system prompt."""
        row = self._require(name)
        self._execute("DELETE FROM messages WHERE conversation = ?", [row.id])
        self._new_revision(row)

    def delete(self, name: str) -> None:
        """Delete a conversation and its messages, if it exists."""
        self._execute("DELETE FROM conversations WHERE owner = ? AND name = ?", [self._owner, name])

    def _find(self, name: str) -> _Row | None:
        """Return the row of the owner's conversation with this name, or None."""
        query = (
            "SELECT id, system, revision, fork_id FROM conversations WHERE owner = ? AND name = ?"
        )
        row = self._execute(query, [self._owner, name]).fetchone()
        return _Row(*row) if row else None

    def _require(self, name: str) -> _Row:
        """Return a conversation's row, or raise InvalidRequest if there is none."""
        if not (row := self._find(name)):
            raise InvalidRequest(f"there is no conversation {name!r}; open it first")
        return row

    def _create(self, name: str, system: str | None, fork_id: str | None) -> int | None:
        """Insert an empty conversation, and return its id."""
        insert = (
            "INSERT INTO conversations (owner, name, system, revision, fork_id) "
            "VALUES (?, ?, ?, ?, ?)"
        )
        revision = secrets.randbits(63)
        return self._execute(insert, [self._owner, name, system, revision, fork_id]).lastrowid

    def _new_revision(self, row: _Row) -> None:
        """Give a conversation a new random revision, so that a running turn sees it has changed."""
        self._execute(
            "UPDATE conversations SET revision = ? WHERE id = ?", [secrets.randbits(63), row.id]
        )
