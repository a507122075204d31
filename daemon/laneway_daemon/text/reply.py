"""A reply's tokens become text that is safe to send: whole characters, and no stop string."""

import codecs
import copy
from collections.abc import Mapping, Sequence

from laneway_abi.protocol.answers import Chunk
from laneway_daemon.text.reasoning import Phase, ReasoningSplitter
from laneway_daemon.text.stops import StopFinder
from laneway_daemon.text.tool_calls import CallParser

_Decoder = codecs.getincrementaldecoder("utf-8")


class ReplyText:
    """This decodes a reply's tokens as they stream, into reasoning, answer text and tool calls.

    It holds back incomplete characters and possible stop strings, which apply only to the answer
    text. Its state depends only on the tokens so far, so feeding them again restores it.
    """

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        stops: Sequence[str],
        reasoning: ReasoningSplitter | None = None,
        calls: CallParser | None = None,
        control_text: Mapping[int, str] = {},
    ) -> None:
        """Prepare to decode a reply, parsing reasoning and tool calls only if given their parsers.

        `control_text` maps control tokens to text such as <|im_end|>, which a stop string may
        contain.
        """
        markers = control_text.items() if stops else ()
        self._stops = StopFinder(stops, {t: m for t, m in markers if m and not token_bytes[t]})
        self._token_bytes = token_bytes
        self._reasoning, self._calls = reasoning, calls
        self._decoder = _Decoder("replace")

    @property
    def stopped(self) -> str:
        """Return the stop string that ended the reply, or "" if none has."""
        return self._stops.found

    def copy(self) -> "ReplyText":
        """Return an independent copy of the decoding state, for a reply with no `CallParser`."""
        twin = copy.copy(self)
        twin._stops, twin._reasoning = copy.copy(self._stops), copy.copy(self._reasoning)
        twin._decoder = _Decoder("replace")
        twin._decoder.setstate(self._decoder.getstate())
        return twin

    def feed(self, token: int, into: Chunk) -> None:
        """Decode a token, and add the text, reasoning and tool calls now certain to `into`."""
        known = token < len(self._token_bytes)  # a model's vocabulary may be padded
        if known and (piece := self._token_bytes[token]):
            self._split_reasoning(self._decoder.decode(piece), into)
        elif token in self._stops.stand_ins and self._is_in_answer():
            self._split_reasoning(self._stops.stand_ins[token], into)

    def finish(self, into: Chunk) -> None:
        """End the reply, and add to `into` all that was held back."""
        self._split_reasoning(self._decoder.decode(b"", final=True), into)
        if self._reasoning:
            self._add_to_chunk(*self._reasoning.finish(), into)
        if self._calls and not self.stopped:
            into.text += self._stops.feed(self._calls.finish())
        into.text += self._stops.held

    def _is_in_answer(self) -> bool:
        """Return whether the next character would be outside reasoning and tool calls."""
        in_reasoning = self._reasoning and self._reasoning.phase == Phase.REASONING
        return not (in_reasoning or (self._calls and self._calls.has_begun))

    def _split_reasoning(self, text: str, into: Chunk) -> None:
        """Split new text into reasoning and answer, and add both to the chunk."""
        self._add_to_chunk(*(self._reasoning.feed(text) if self._reasoning else ("", text)), into)

    def _add_to_chunk(self, reasoning: str, answer: str, into: Chunk) -> None:
        """Append reasoning and answer text to `into`, unless a stop string has ended the reply.

        The answer text is first searched for tool calls, and then for stop strings.
        """
        if not self._stops.found:
            into.reasoning += reasoning
            into.text += self._stops.feed(self._calls.feed(answer, into) if self._calls else answer)
