"""A prompt that is too long loses its oldest parts, if the request allows that.

It is cut in strides of about a quarter of its room, at places that depend only on what lies before
them. The next turns then begin as this one does, and find it in the prefix cache.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from laneway_abi.protocol.requests import Message

_STAYING_ROLES = ("system", "developer")


def shorten_context(context: list[int], excess: int, room: int) -> list[int]:
    """Return the tokens of earlier turns without their oldest, but for the first, often a BOS."""
    return context[:1] + context[1 + excess + room // 4 :]


def shorten_chat(
    messages: Sequence[Message], room: int, fits: Callable[[list[Message]], bool]
) -> list[Message]:
    """Return a chat without enough of its oldest turns to fit `room` tokens, or without all it may.

    The system messages stay, and so do the last message of the user's and the last turn. After that
    message, an agent's oldest calls go, each with its results.
    """
    question = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)

    def kept(cut: int) -> list[Message]:
        return [
            message
            for index, message in enumerate(messages)
            if index >= cut or index == question or message.role in _STAYING_ROLES
        ]

    cuts, strides, characters = [], [], 0
    for index, message in enumerate(messages):
        if message.role == ("user" if index <= question else "assistant"):
            cuts.append(index)
            strides.append(characters // room)  # a token has about four characters
        characters += len(message.text) * (message.role not in _STAYING_ROLES)
        characters += sum(len(call.function.arguments) for call in message.tool_calls or ())
    if not cuts:
        return list(messages)
    least = min(bisect_left(cuts, True, key=lambda cut: fits(kept(cut))), len(cuts) - 1)
    starts_stride = (
        at for at in range(max(least, 1), len(cuts) - 1) if strides[at] > strides[at - 1]
    )
    return kept(cuts[next(starts_stride, least)])
