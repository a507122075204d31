"""A turn is a chat on a conversation's history. It is stored before its result is delivered."""

from msgspec.structs import replace

from laneway_abi.errors import Unsupported
from laneway_abi.protocol.answers import Chunk, Finished, Started
from laneway_abi.protocol.requests import Message, Resume, Turn
from laneway_daemon.disk_cache.entries import conversation_tag
from laneway_daemon.serving.prompts import ChatPrompt
from laneway_daemon.serving.request import RequestHandle
from laneway_daemon.serving.turn_order import TurnOrder
from laneway_daemon.store.conversations import Conversations, StoredTurn, changed_error
from laneway_daemon.store.database import Database

_UNSTORABLE = ("logits", "prompt_logprobs", "tools")


async def answer_turn(
    request: Turn, handle: RequestHandle, database: Database, order: TurnOrder
) -> Finished:
    """Generate the reply to a conversation's next message, store both, and return `Finished`.

    It first waits for the conversation's earlier turns. A `turn_id` that is already stored is
    answered from the store, and a cancelled turn is not stored. The options `logits`,
    `prompt_logprobs` and `tools` raise Unsupported.
    """
    for option in _UNSTORABLE:
        if getattr(request.options, option):
            raise unsupported_in_conversation(option)
    owner, name, turn_id = handle.caller.owner, request.conversation, request.turn_id
    async with order.hold(owner, name, turn_id):
        await handle.use_model()
        stored, history, revision = await database.read(
            lambda db: Conversations(db, owner).before_turn(name, turn_id)
        )
        if stored:
            return _replay(request, stored, handle)
        if request.resume and request.resume.ticket.revision != revision:
            raise changed_error(name)
        messages = ChatPrompt([*history, Message("user", request.message)])
        ticket = await handle.issue_ticket(request, messages, revision)
        stream = await handle.open_stream(request, ticket)
        stream.job.conversation = conversation_tag(owner, name)
        finished = await stream.run()
        if finished.finish_reason != "cancelled":
            turn = StoredTurn(replace(ticket, prompt=[]), replace(finished, last=stream.whole))
            await database.write(
                lambda db: Conversations(db, owner).add_turn(name, turn_id, request.message, turn)
            )
        return finished


def unsupported_in_conversation(option: str) -> Unsupported:
    """Return the Unsupported error for an option that a conversation's turn may not use."""
    message = f"the option {option!r} is not supported in a conversation; use chat()"
    return Unsupported(message, field=option)


def _replay(request: Turn, stored: StoredTurn, handle: RequestHandle) -> Finished:
    """Answer a turn that is already stored, with the part of it that the client does not have."""
    if not request.resume:
        handle.sink(Started(request.id, stored.ticket))
    had = request.resume or Resume(stored.ticket, [], 0)
    tokens = len(had.reply)
    whole = stored.finished.last
    missing = len(whole.tokens[tokens:])
    # Log-probabilities run to the end, but not always from the start.
    logprobs = whole.logprobs[-missing:] if missing else []
    rest = Chunk(request.id, whole.text[had.characters :], whole.tokens[tokens:], logprobs)
    rest.reasoning = whole.reasoning[had.reasoning_characters :]
    return replace(stored.finished, id=request.id, last=rest)
