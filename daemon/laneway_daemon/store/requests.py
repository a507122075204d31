"""Requests that need only the store are answered here.

Each can safely be repeated, as it is after a reconnection.
"""

import sqlite3

from laneway_abi.protocol import requests as r
from laneway_abi.protocol.answers import Answer, Done, History, Names
from laneway_daemon.store.conversations import Conversations
from laneway_daemon.store.database import Database


async def answer_store_request(request: r.StoreRequest, owner: str, database: Database) -> Answer:
    """List, read, open, fork, clear or delete an owner's conversations, in one transaction."""

    def work(connection: sqlite3.Connection) -> Answer:
        """Carry out the request on the database's thread, and return its answer."""
        conversations = Conversations(connection, owner)
        match request:
            case r.ListConversations():
                return Names(request.id, conversations.names())
            case r.GetHistory():
                return History(request.id, conversations.history(request.conversation))
            case r.OpenConversation():
                conversations.open(request.conversation, request.system)
            case r.ForkConversation():
                conversations.fork(request.conversation, request.target, request.fork_id)
            case r.ClearConversation():
                conversations.clear(request.conversation)
            case r.DeleteConversation():
                conversations.delete(request.conversation)
        return Done(request.id)

    reads = isinstance(request, r.ListConversations | r.GetHistory)
    return await (database.read(work) if reads else database.write(work))
