"""A reply's reasoning is split from its answer as it streams."""

from enum import Enum, auto

from laneway_daemon.text.holding import possible_start

Tags = tuple[str, str]
_TAGS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|channel>thought", "<channel|>"),
]


def reasoning_tags(template: str) -> Tags | None:
    """Return the known reasoning tags, such as <think> and </think>, in a template, or None."""
    return next((tags for tags in _TAGS if any(tag in template for tag in tags)), None)


class Phase(Enum):
    """This says whether a streaming reply is in its REASONING or its ANSWER, or is UNDECIDED.

    It is UNDECIDED until its first text shows whether a tag such as <think> opens it.
    """

    UNDECIDED = auto()  # reasoning can open only at the start of a reply
    REASONING = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """This splits a streaming reply into reasoning, between tags such as <think>, and answer.

    `ReplyText` feeds it. It drops the tags, and the white space around the reasoning and before the
    answer.
    """

    def __init__(self, tags: Tags, prompt_end: str) -> None:
        """Set the starting `Phase` by whether `prompt_end` ends with one of the reasoning tags.

        A chat template may have opened the reasoning itself, or opened and closed it.
        """
        self._open, self._close = tags
        self.phase = Phase.UNDECIDED
        if prompt_end.rstrip().endswith(self._open):
            self.phase = Phase.REASONING
        elif prompt_end.rstrip().endswith(self._close):
            self.phase = Phase.ANSWER
        self._held = ""
        self._after_tag = self.phase == Phase.REASONING

    def feed(self, new: str) -> tuple[str, str]:
        """Take more of the reply, and return the new text as the pair (reasoning, answer).

        Text that may be the start of a reasoning tag, or white space before one, is held back.
        """
        text, self._held = self._held + new, ""
        reasoning = ""
        if self.phase == Phase.UNDECIDED:
            if text.lstrip().startswith(self._open):
                text = text.partition(self._open)[2]
                self.phase, self._after_tag = Phase.REASONING, True
            elif self._open.startswith(text.lstrip()):
                self._held = text
                return "", ""
            else:
                self.phase = Phase.ANSWER
        if self.phase == Phase.REASONING:
            text = text.lstrip() if self._after_tag else text
            inside, closed, text = text.partition(self._close)
            reasoning = inside[: None if closed else possible_start(inside, self._close)].rstrip()
            if not closed:
                self._held = inside[len(reasoning) :]
                self._after_tag &= not reasoning
                return reasoning, ""
            self.phase, self._after_tag = Phase.ANSWER, True
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        """End the reply, and return the reasoning and answer that were held back."""
        return (self._held.rstrip(), "") if self.phase == Phase.REASONING else ("", self._held)
