"""Folding rearranges a chat into an order of roles that its template shows in full.

Many templates refuse or drop a late system message, or two turns of one role. Each rule here
applies only if the template fails a small sample chat of that shape, so a template that takes a
chat as it is gets it unchanged. No rule moves text earlier, which would spoil the prefix cache.
"""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

from laneway_abi.protocol.requests import join_paragraphs
from laneway_daemon.text.tool_prompt import Fields

# It says whether a template fails on a sample chat. See `ChatTemplate.mishandles` for the letters.
Mishandles = Callable[[str], bool]

_SYSTEM_BEFORE_USER = ("SUASU", "UASU", "UASUA")
_SYSTEM_BEFORE_REPLY = ("USAU", "UAUS")
_EMPTY_USER_TURN = {"role": "user", "content": ""}
_REPEATED = {"system": ["SSU"], "user": ["UU", "UAUU"], "assistant": ["UAAU"], "tool": []}


def fold_chat(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Return the chat in a form of which the template loses nothing. It takes linear time."""
    messages = [part for message in messages for part in _drop_or_split_reply(message, mishandles)]
    if not messages:  # they were all empty replies
        return [_EMPTY_USER_TURN]
    messages = _move_system_after_results(messages, mishandles)
    messages = _turn_system_into_user(messages, mishandles)
    messages = _merge_repeated_roles(messages, mishandles)
    return _open_with_user(messages, mishandles)


def _drop_or_split_reply(message: Fields, mishandles: Mishandles) -> Iterator[Fields]:
    """Yield a message, unless it is a reply that the template cannot show as one turn.

    An empty reply is then left out, and text beside tool calls becomes a turn before them.
    """
    text, calls = message["content"], message.get("tool_calls")
    is_empty = not (text or calls or message.get("reasoning_content"))
    if message["role"] == "assistant" and is_empty and mishandles("UEU"):
        return
    if text and calls and mishandles("UBT") and not mishandles("UACT"):
        yield {"role": message["role"], "content": text}
        message = message | {"content": ""}
    yield message


def _move_system_after_results(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Move any system message that parts a call from its results to after the last of them."""
    moved: list[Fields] = []
    samples = ("UCST", *_SYSTEM_BEFORE_USER, *_SYSTEM_BEFORE_REPLY)
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "tool")):
        run = list(group)
        roles = [message["role"] for message in run]
        interrupts = moved and ("system", "tool") in pairwise(roles)
        if interrupts and any(map(mishandles, samples)):
            run.sort(key=lambda message: message["role"] == "system")
        moved += run
    return moved


def _turn_system_into_user(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Make each system message that cannot stay where it is a part of the user's turn there."""
    opening, last_role = _count_opening_system(messages), messages[-1]["role"]
    sample = "S" if opening == len(messages) else "SUA" if last_role == "assistant" else "SU"
    if opening and mishandles(sample):
        opening = 0
    folded = messages[:opening]
    for _, group in groupby(messages[opening:], lambda m: m["role"] in ("system", "user")):
        run = list(group)
        first = _find_misplaced_system(run, mishandles, opens_chat=not folded)
        if first is not None:  # it joins the user's turn before it, and earlier ones stay apart
            start = max(0, first - 1)
            run[start:] = [_merge_messages(run[start:]) | {"role": "user"}]
        folded += run
    return folded


def _find_misplaced_system(
    run: list[Fields], mishandles: Mishandles, *, opens_chat: bool
) -> int | None:
    """Return the index of the first system message in `run` that must become the user's, if any.

    `run` is all the system and user messages between two replies. With `opens_chat`, nothing comes
    before it, since the template cannot keep an opening system message.
    """
    roles = [message["role"] for message in run]
    if "system" not in roles:
        return None
    if (opens_chat and roles[0] == "system") or any(map(mishandles, _SYSTEM_BEFORE_USER)):
        return roles.index("system")
    if roles[-1] == "system" and any(map(mishandles, _SYSTEM_BEFORE_REPLY)):
        return len(run) - _count_opening_system(run[::-1])
    return None


def _merge_repeated_roles(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Merge neighbours of one role, if the template cannot show two of that role in a row."""
    merged: list[Fields] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        must_merge = len(run) > 1 and any(map(mishandles, _REPEATED[role]))
        merged += [_merge_messages(run)] if must_merge else run
    return merged


def _open_with_user(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Put an empty turn of the user's first, if the template needs the user to speak first."""
    opening = _count_opening_system(messages)
    roles = [message["role"] for message in messages[opening:]]
    sample = ("SA" if opening else "A") + ("U" if "user" in roles else "")
    if roles[:1] == ["assistant"] and mishandles(sample):
        return [*messages[:opening], _EMPTY_USER_TURN, *messages[opening:]]
    return messages


def _count_opening_system(messages: list[Fields]) -> int:
    """Return the number of system messages with which a chat opens."""
    return next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))


def _merge_messages(run: list[Fields]) -> Fields:
    """Return one message that has the text, reasoning and calls of several."""
    merged = run[0] | {"content": join_paragraphs(message["content"] for message in run)}
    if reasoning := join_paragraphs(message.get("reasoning_content") for message in run):
        merged["reasoning_content"] = reasoning
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged
