"""A conversation's turn: a chat on its history, stored before its result is delivered."""

import asyncio
from weakref import WeakValueDictionary

from msgspec.structs import replace

from laneway_abi.errors import Unsupported
from laneway_abi.protocol.answers import Chunk, Finished, Started
from laneway_abi.protocol.requests import Message, Resume, Turn
from laneway_daemon.serving.exchange import Exchange
from laneway_daemon.serving.inference import Inference
from laneway_daemon.serving.streams import Stream
from laneway_daemon.store.conversations import Conversations, StoredTurn, changed_error
from laneway_daemon.store.database import Database

_UNSTORABLE = ("logits", "prompt_logprobs", "tools", "controller")


class Turns:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def take(self, request: Turn, exchange: Exchange, inference: Inference) -> Finished:
        """One conversation's turns run in order, each on the history that the last one left."""
        for option in _UNSTORABLE:
            if getattr(request.options, option):
                raise Unsupported(
                    f"the option {option!r} is not supported in a conversation; use chat()",
                    field=option,
                )
        owner, name = exchange.caller.owner, request.conversation
        async with self._locks.setdefault((owner, name), asyncio.Lock()):
            stored, history, revision = await self._database.read(
                lambda db: Conversations(db, owner).before_turn(name, request.turn_id)
            )
            if stored:
                return _replay(request, stored, exchange)
            if request.resume and request.resume.ticket.revision != revision:
                raise changed_error(name)
            ticket = await inference.ticket(
                request, (*history, Message("user", request.message)), revision
            )
            finished = await inference.stream(request, ticket, exchange)
            if finished.finish_reason != "cancelled":
                assert isinstance(exchange.stream, Stream)
                turn = StoredTurn(
                    replace(ticket, prompt=[]), replace(finished, last=exchange.stream.whole)
                )
                await self._database.write(
                    lambda db: Conversations(db, owner).add_turn(
                        name, request.turn_id, request.message, turn
                    )
                )
            return finished


def _replay(request: Turn, stored: StoredTurn, exchange: Exchange) -> Finished:
    """The part of a stored turn that the client does not have."""
    if not request.resume:
        exchange.sink(Started(request.id, stored.ticket))
    had = request.resume or Resume(stored.ticket, [], 0)
    tokens = len(had.reply)
    whole = stored.finished.last
    missing = len(whole.tokens[tokens:])
    # Log-probabilities run to the end, but not always from the start.
    logprobs = whole.logprobs[-missing:] if missing else []
    rest = Chunk(request.id, whole.text[had.characters :], whole.tokens[tokens:], logprobs)
    rest.reasoning = whole.reasoning[had.reasoning_characters :]
    return replace(stored.finished, id=request.id, last=rest)
