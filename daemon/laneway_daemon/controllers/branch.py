"""One branch of a controlled request: its tokens, and what its client has been told. No I/O."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple

from laneway_abi.processes.controllers import Change, Choice
from laneway_abi.protocol.answers import Chunk, Steering
from laneway_abi.protocol.records import FinishReason, StorageWrite
from laneway_daemon.text.reply import ReplyText

_KEPT_LOG_CHARACTERS = 4000


class Misstep(Exception):
    """The controller asked for what this branch cannot do."""


class Bounds(NamedTuple):
    max_tokens: int
    context: int
    eos_tokens: Sequence[int]  # the guest knows them all as the first
    stop_tokens: Collection[int]


class _Told(NamedTuple):
    """The state after some of the reply's tokens, for a backtrack to return to."""

    text: ReplyText
    characters: int
    reasoning_characters: int


class Branch:
    """An end-of-turn token goes to the controller, and to the client only if more follows it."""

    def __init__(self, prompt: list[int], text: ReplyText, bounds: Bounds) -> None:
        self.number = 0
        self.tokens, self.prompt_tokens = list(prompt), len(prompt)
        self.draws = 0  # it never rewinds, or a backtrack would only lead to the same tokens
        self.temperature: float | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.log = ""  # the end of it
        self._bounds = bounds
        self._told = [_Told(text, 0, 0)]
        self._news = Steering()
        self._unsent = Chunk(0, "", [])

    @property
    def max_tokens(self) -> int:
        return min(self._bounds.max_tokens, self._bounds.context - self.prompt_tokens)

    def fork(self, number: int) -> "Branch":
        """Only when all its tokens have been taken."""
        twin = copy.copy(self)
        twin.number, twin.tokens, twin._told = number, list(self.tokens), list(self._told)
        twin._news, twin._unsent = Steering(number, self.number), Chunk(0, "", [])
        return twin

    def note(self, log: str, writes: Sequence[StorageWrite] = ()) -> None:
        self.log = (self.log + log)[-_KEPT_LOG_CHARACTERS:]
        self._news.log += log
        self._news.writes += writes

    def apply(self, choice: Choice, drawn: int | None) -> tuple[Change, bool]:
        """The change as its controller is to see it, and whether a splice made any of it."""
        eos_tokens, tokens = self._bounds.eos_tokens, [] if drawn is None else [drawn]
        seen = eos_tokens[0] if choice.allows_eos and drawn in eos_tokens else drawn
        splice = next(
            (s for s in choice.splices if not s.when_sampled or seen in s.when_sampled), None
        )
        backtrack, forced = (splice.backtrack, splice.ff_tokens) if splice else (0, [])
        spliced = bool(backtrack or forced)
        self.draws += len(tokens)
        if tokens and backtrack:
            backtrack, tokens = backtrack - 1, []
        self._cut(backtrack)
        self._extend(tokens + forced)
        kept = [seen] if tokens and seen is not None else []
        return Change(self.number, backtrack, kept + forced, seen), spliced

    def finish(self, reason: FinishReason) -> None:
        text = self._told[-1].text.copy()
        text.finish(self._unsent)
        self.stop_string = text.stopped or None
        self.finish_reason = self._news.finish_reason = "stop_string" if text.stopped else reason

    def take(self) -> Chunk | None:
        """What the client has yet to hear."""
        chunk, quiet = self._unsent, Steering(self.number)
        if not chunk.tokens and self._news == quiet:
            return None
        chunk.steering, self._news, self._unsent = self._news, quiet, Chunk(0, "", [])
        return chunk

    def _cut(self, count: int) -> None:
        if count > len(self.tokens):
            raise Misstep(f"it took back {count} tokens, of {len(self.tokens)}")
        del self.tokens[len(self.tokens) - count :]
        self.prompt_tokens = min(self.prompt_tokens, len(self.tokens))
        before, told = self._told[-1], len(self._told)
        del self._told[len(self.tokens) - self.prompt_tokens + 1 :]
        after, news = self._told[-1], self._news
        news.backtrack = told - len(self._told)
        news.erased = before.characters - after.characters
        news.erased_reasoning = before.reasoning_characters - after.reasoning_characters

    def _extend(self, tokens: list[int]) -> None:
        reason: FinishReason | None = None
        end = self.prompt_tokens + self.max_tokens
        for token in tokens[: end - len(self.tokens)]:
            if token in self._bounds.stop_tokens:
                reason = "stop_token"
                break
            self.tokens.append(token)
        untold = self.tokens[self.prompt_tokens + len(self._told) - 1 :]
        at_eos = bool(untold) and untold[-1] in self._bounds.eos_tokens
        for token in untold[: len(untold) - at_eos]:
            if self._tell(token):
                reason = "stop_string"
                break
        if reason or len(self.tokens) == end:
            self.finish(reason or ("eos" if at_eos else "length"))

    def _tell(self, token: int) -> bool:
        """Whether it completed a stop string."""
        last, piece = self._told[-1], Chunk(0, "", [token])
        (text := last.text.copy()).feed(token, piece)
        self._unsent.extend(piece)
        self._told.append(
            _Told(
                text,
                last.characters + len(piece.text),
                last.reasoning_characters + len(piece.reasoning),
            )
        )
        return bool(text.stopped)
