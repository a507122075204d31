"""Each choice of an OpenAI completion is one reply, written chunk by chunk or whole."""

import codecs
from typing import Protocol

from laneway_abi.protocol.answers import Chunk
from laneway_abi.protocol.records import TokenLogprob, ToolCallDelta
from laneway_abi.protocol.requests import Prompt
from laneway_daemon.doors.http.translation.fields import Json
from laneway_daemon.doors.http.translation.logprobs import Spell, logprob_entries, token_label


class ChoiceWriter(Protocol):
    """A choice writer formats one reply as an entry of `choices` in an OpenAI completion.

    `CompletionWriter` keeps one for each reply: a `ChatChoiceWriter` or a `TextChoiceWriter`.
    """

    def events(self, chunk: Chunk, finish_reason: str | None) -> list[Json]:
        """Return the `choices` entries that stream a chunk, one for each event.

        `finish_reason` is None except with the reply's last chunk.
        """

    def whole(self, chunk: Chunk, finish_reason: str) -> Json:
        """Return the `choices` entry of an unstreamed response, from a chunk of the whole reply."""


def _call_fields(piece: ToolCallDelta) -> Json:
    """Return a streamed fragment of a tool call, or a whole one, as an entry of `tool_calls`.

    Only the first fragment has the id, type and name, since clients join the strings of all
    fragments.
    """
    if not piece.id:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": piece.id, "type": "function", "function": function}


class ChatChoiceWriter:
    """This formats one reply as an entry of `choices` for /v1/chat/completions.

    The entry holds the assistant's `message`, or in a stream a `delta` of it.
    """

    def __init__(self, spell: Spell, wants_logprobs: bool) -> None:
        self._spell, self._wants_logprobs = spell, wants_logprobs
        self._begun = False

    def events(self, chunk: Chunk, finish_reason: str | None) -> list[Json]:
        """Return one `choices` entry each for any reasoning, text and tool calls in a chunk.

        An entry with the role opens the reply, and one with the `finish_reason` ends it.
        """

        def event(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            """Return this choice's entry in one event of the stream."""
            return {
                "index": chunk.id,
                "delta": delta,
                "logprobs": logprobs,
                "finish_reason": reason,
            }

        events = [] if self._begun else [event({"role": "assistant", "content": ""})]
        self._begun = True
        if chunk.reasoning:
            events.append(event({"reasoning_content": chunk.reasoning}))
        if chunk.text or chunk.logprobs:
            events.append(event({"content": chunk.text}, self._logprobs_field(chunk)))
        if chunk.tool_calls:
            pieces = [{"index": piece.index} | _call_fields(piece) for piece in chunk.tool_calls]
            events.append(event({"tool_calls": pieces}))
        return [*events, event({}, reason=finish_reason)] if finish_reason else events

    def whole(self, chunk: Chunk, finish_reason: str) -> Json:
        """Return the `choices` entry whose `message` is the whole reply, given as one chunk."""
        message: Json = {"role": "assistant", "content": chunk.text, "refusal": None}
        if chunk.reasoning:
            message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            message["content"] = chunk.text or None
            message["tool_calls"] = list(map(_call_fields, chunk.tool_calls))
        return {
            "index": chunk.id,
            "message": message,
            "logprobs": self._logprobs_field(chunk),
            "finish_reason": finish_reason,
        }

    def _logprobs_field(self, chunk: Chunk) -> Json | None:
        """Return a chunk's `logprobs` field, or None if the request did not ask for it."""
        if not self._wants_logprobs:
            return None
        return {"content": logprob_entries(chunk.logprobs, self._spell), "refusal": None}


class TextChoiceWriter:
    """This formats one reply as an entry of `choices` for /v1/completions.

    The entry holds plain `text`, after the prompt if `echo` is set, and `logprobs` if asked for.
    """

    def __init__(
        self, spell: Spell, wants_logprobs: bool, prompt: Prompt, tokens: list[int], *, echo: bool
    ) -> None:
        self._spell, self._wants_logprobs = spell, wants_logprobs
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        if not isinstance(prompt, str):
            needed = tokens if echo or wants_logprobs else []
            prompt = b"".join(map(spell, needed)).decode(errors="replace")
        self._echo = (prompt, tokens[0]) if echo else None
        self._prompt_characters = len(prompt)
        self._offset = 0 if echo else len(prompt)

    def events(self, chunk: Chunk, finish_reason: str | None) -> list[Json]:
        """Return a list of the one `choices` entry that streams a chunk, as `whole` makes it."""
        return [self._entry(chunk, finish_reason)]

    def whole(self, chunk: Chunk, finish_reason: str) -> Json:
        """Return the `choices` entry for a reply that is not streamed, given as one chunk."""
        return self._entry(chunk, finish_reason)

    def _entry(self, chunk: Chunk, finish_reason: str | None) -> Json:
        """Return the `choices` entry for the reply's next chunk, and advance the text offsets.

        With `echo`, the first entry's text opens with the prompt.
        """
        text, rows = chunk.text, []
        if self._echo:
            (prompt, first_token), self._echo = self._echo, None
            text = prompt + text
            rows = [
                self._next_logprob_row(first_token, None),
                *(self._next_logprob_row(s.token, s) for s in chunk.prompt_logprobs),
            ]
            # A BOS that the tokenizer added is not in the text.
            self._offset = self._prompt_characters
        rows += [self._next_logprob_row(score.token, score) for score in chunk.logprobs]
        logprobs = {
            name: [row[name] for row in rows]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        return {
            "index": chunk.id,
            "text": text,
            "logprobs": logprobs if self._wants_logprobs else None,
            "finish_reason": finish_reason,
        }

    def _next_logprob_row(self, token: int, score: TokenLogprob | None) -> Json:
        """Return a token's value for each list in `logprobs`, and move `text_offset` past it.

        `score` is None for an echoed prompt's first token, which has no log-probability.
        """
        offset, piece = self._offset, self._spell(token)
        self._offset += len(self._decoder.decode(piece))
        top = score and {
            token_label(self._spell(t)): p for t, p in (score.top | {token: score.logprob}).items()
        }
        return {
            "tokens": token_label(piece),
            "token_logprobs": score and score.logprob,
            "top_logprobs": top,
            "text_offset": offset,
        }
