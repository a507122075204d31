"""Folding rearranges a chat into an order of roles that its template shows in full.

Many templates refuse or drop a late system message, or two turns of one role. Each rule here
applies only if the template fails a small sample chat of that shape, so a template that takes a
chat as it is gets it unchanged. No rule moves text into an earlier turn, which would spoil the
prefix cache.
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
    """Merge, move or relabel a chat's messages so that its chat template renders them all.

    Each change is made only if `mishandles` says that the template fails on a sample chat with that
    order of roles. It takes linear time.
    """
    messages = [part for message in messages for part in _drop_or_split_reply(message, mishandles)]
    if not messages:  # they were all empty replies
        return [_EMPTY_USER_TURN]
    messages = _move_system_after_results(messages, mishandles)
    messages = _separate_calls(messages, mishandles)
    messages = _turn_system_into_user(messages, mishandles)
    messages = _merge_repeated_roles(messages, mishandles)
    return _open_with_user(messages, mishandles)


def _drop_or_split_reply(message: Fields, mishandles: Mishandles) -> Iterator[Fields]:
    """Yield a message unchanged, or drop or split it if the chat template cannot render it.

    An empty assistant message is dropped. One with both text and tool calls becomes two messages,
    with the text first.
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
    """Move system messages from between a tool call and its results to after the results.

    Nothing moves if the chat template can render system messages in the middle of a chat.
    """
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


def _separate_calls(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Give each call a turn of its own before its result, if the template shows one call a turn."""
    turns: list[list[Fields]] = []  # each is a message and the tool results that follow it
    for message in messages:
        if not (turns and message["role"] == "tool"):
            turns.append([])
        turns[-1].append(message)
    separated: list[Fields] = []
    for message, *results in turns:
        calls = message.get("tool_calls", ())
        if len(calls) < 2 or not mishandles("UPTT") or mishandles("UCTCT"):
            separated += [message, *results]
            continue
        places = {call.get("id"): at for at, call in enumerate(calls)}
        answers: list[list[Fields]] = [[] for _ in calls]
        for at, result in enumerate(results):
            answers[places.get(result.get("tool_call_id", ""), min(at, len(calls) - 1))] += [result]
        for call, answer in zip(calls, answers, strict=True):
            separated += [message | {"tool_calls": [call]}, *answer]
            message = {"role": "assistant", "content": ""}
    return separated


def _turn_system_into_user(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Merge each system message that the template cannot render in place into a user message.

    One that has no neighbouring user message becomes a user message itself.
    """
    opening, last_role = _count_opening_system(messages), messages[-1]["role"]
    sample = "S" if opening == len(messages) else "SUA" if last_role == "assistant" else "SU"
    if opening and last_role == "tool" and not mishandles("UCT"):
        sample = "SUCT"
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
    """Return the index in `run` of the first system message that the template cannot render.

    Return None if there is none. `run` is a stretch of consecutive system and user messages.
    `opens_chat` means that it starts the chat, and that the template cannot keep a system message
    there.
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
    """Merge consecutive messages of one role, if the chat template cannot render two in a row."""
    merged: list[Fields] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        must_merge = len(run) > 1 and any(map(mishandles, _REPEATED[role]))
        merged += [_merge_messages(run)] if must_merge else run
    return merged


def _open_with_user(messages: list[Fields], mishandles: Mishandles) -> list[Fields]:
    """Insert an empty user message before an opening assistant one, if the template needs it."""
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
    """Join the text, reasoning and tool calls of several messages, under the first one's role."""
    merged = run[0] | {"content": join_paragraphs(message["content"] for message in run)}
    if reasoning := join_paragraphs(message.get("reasoning_content") for message in run):
        merged["reasoning_content"] = reasoning
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged
