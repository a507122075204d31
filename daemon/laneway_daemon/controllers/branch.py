"""A branch is one of the replies that a controlled request can fork into. It has no I/O."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple

from laneway_abi.processes.controllers import Change, Choice
from laneway_abi.protocol.answers import Chunk, Steering
from laneway_abi.protocol.records import FinishReason, StorageWrite
from laneway_daemon.text.reply import ReplyText

_KEPT_LOG_CHARACTERS = 4000


class ImpossibleChoice(Exception):
    """This is raised when a controller asks for the impossible, which fails its request.

    It may take back more tokens than there are, or ask to sample with no token to follow.
    """


class ReplyLimits(NamedTuple):
    """These are the length limits and ending tokens for each reply of a controller's request."""

    max_tokens: int
    context: int
    eos_tokens: Sequence[int]  # the guest sees each of these as the first of them
    stop_tokens: Collection[int]


class _TextState(NamedTuple):
    """This is a snapshot of a reply's decoder and text lengths, which `Branch` keeps per token.

    It is restored when the controller takes later tokens back.
    """

    text: ReplyText
    characters: int
    reasoning_characters: int


class Branch:
    """This holds one of the replies that a controller can fork a request into.

    `ControlledReply` applies the controller's choices to its tokens, and takes from it the output
    not yet sent. An end-of-sequence token goes to the client only if more follows it.
    """

    def __init__(self, prompt: list[int], text: ReplyText, limits: ReplyLimits) -> None:
        self.number = 0
        self.tokens, self.prompt_tokens = list(prompt), len(prompt)
        self.draws = 0  # never rewound, or a backtrack would only draw the same tokens again
        self.temperature: float | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.log = ""  # the end of the guest's log, for an error message
        self._limits = limits
        self._text_states = [_TextState(text, 0, 0)]
        self._unsent_events = Steering()
        self._unsent = Chunk(0, "", [])

    @property
    def max_tokens(self) -> int:
        """Return the reply's token limit: the request's, or the context left after the prompt."""
        return min(self._limits.max_tokens, self._limits.context - self.prompt_tokens)

    def fork(self, number: int) -> "Branch":
        """Return a copy of this branch under a new number. No tokens may be waiting to be sent."""
        twin = copy.copy(self)
        twin.number, twin.tokens, twin._text_states = (
            number,
            list(self.tokens),
            list(self._text_states),
        )
        twin._unsent_events, twin._unsent = Steering(number, self.number), Chunk(0, "", [])
        return twin

    def record_log(self, log: str, writes: Sequence[StorageWrite] = ()) -> None:
        """Queue the controller's log text and shared-variable writes for the client.

        The last `_KEPT_LOG_CHARACTERS` of the log are also kept for error messages.
        """
        self.log = (self.log + log)[-_KEPT_LOG_CHARACTERS:]
        self._unsent_events.log += log
        self._unsent_events.writes += writes

    def apply(self, choice: Choice, drawn: int | None) -> tuple[Change, bool]:
        """Append the sampled token `drawn`, if any, and apply the first matching splice.

        A splice takes tokens back and then appends forced ones. Return the `Change` to tell the
        controller, and whether a splice altered the tokens. This may finish the branch.
        """
        eos_tokens, tokens = self._limits.eos_tokens, [] if drawn is None else [drawn]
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
        """Mark this reply as ended, and queue its held-back text and finish reason for the client.

        If that text completes a stop string, the reason becomes "stop_string".
        """
        text = self._text_states[-1].text.copy()
        text.finish(self._unsent)
        self.stop_string = text.stopped or None
        self.finish_reason = self._unsent_events.finish_reason = (
            "stop_string" if text.stopped else reason
        )

    def take_chunk(self) -> Chunk | None:
        """Remove and return this reply's unsent tokens, text and events as a `Chunk`, or None."""
        chunk, quiet = self._unsent, Steering(self.number)
        if not chunk.tokens and self._unsent_events == quiet:
            return None
        chunk.steering, self._unsent_events, self._unsent = (
            self._unsent_events,
            quiet,
            Chunk(0, "", []),
        )
        return chunk

    def _cut(self, count: int) -> None:
        """Take back the last `count` tokens, and note how much text the client must erase.

        This may cut into the prompt. Raise ImpossibleChoice if there are too few tokens.
        """
        if count > len(self.tokens):
            raise ImpossibleChoice(f"it took back {count} tokens, of {len(self.tokens)}")
        del self.tokens[len(self.tokens) - count :]
        self.prompt_tokens = min(self.prompt_tokens, len(self.tokens))
        before, state_count = self._text_states[-1], len(self._text_states)
        del self._text_states[len(self.tokens) - self.prompt_tokens + 1 :]
        after, events = self._text_states[-1], self._unsent_events
        events.backtrack = state_count - len(self._text_states)
        events.erased = before.characters - after.characters
        events.erased_reasoning = before.reasoning_characters - after.reasoning_characters

    def _extend(self, tokens: list[int]) -> None:
        """Append and decode tokens, and finish at a stop token, stop string or length limit."""
        reason: FinishReason | None = None
        end = self.prompt_tokens + self.max_tokens
        for token in tokens[: end - len(self.tokens)]:
            if token in self._limits.stop_tokens:
                reason = "stop_token"
                break
            self.tokens.append(token)
        undecoded = self.tokens[self.prompt_tokens + len(self._text_states) - 1 :]
        at_eos = bool(undecoded) and undecoded[-1] in self._limits.eos_tokens
        for token in undecoded[: len(undecoded) - at_eos]:
            if self._decode_token(token):
                reason = "stop_string"
                break
        if reason or len(self.tokens) == end:
            self.finish(reason or ("eos" if at_eos else "length"))

    def _decode_token(self, token: int) -> bool:
        """Queue a token and its text for the client. Return whether it completed a stop string."""
        last, piece = self._text_states[-1], Chunk(0, "", [token])
        (text := last.text.copy()).feed(token, piece)
        self._unsent.extend(piece)
        self._text_states.append(
            _TextState(
                text,
                last.characters + len(piece.text),
                last.reasoning_characters + len(piece.reasoning),
            )
        )
        return bool(text.stopped)
