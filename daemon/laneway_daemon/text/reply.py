"""Turns a reply's tokens into text that is safe to send: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class ReplyText:
    """Its state depends only on the tokens so far, so feeding them again restores it."""

    def __init__(self, token_bytes: Sequence[bytes], stops: Sequence[str]) -> None:
        self.stopped = False
        self._token_bytes = token_bytes
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, token: int) -> str:
        known = token < len(self._token_bytes)  # a model's vocabulary may be padded
        return self._release(self._decoder.decode(self._token_bytes[token] if known else b""))

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._decoder.decode(b"", final=True)) + self._held

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        found = [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if found:  # the first to be complete, so token boundaries make no difference
            self.stopped = True
            return text[: min(found)[1]]
        safe = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
