"""A reply's reasoning is split from its answer as it streams."""

from enum import Enum, auto

from laneway_daemon.text import channels
from laneway_daemon.text.holding import find_marker
from laneway_daemon.text.tool_forms import GPT_OSS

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
    if channels.TAGS[0] in template:  # its closing tag says nothing, as other models use it too
        return channels.TAGS
    return next((tags for tags in _TAGS if any(tag in template for tag in tags)), None)


class Phase(Enum):
    """This says whether a streaming reply is in its REASONING or its ANSWER, or is UNDECIDED.

    It is UNDECIDED until its first text shows whether a tag such as <think> opens it.
    """

    UNDECIDED = auto()  # at the start of a reply, and in each header of a reply with channels
    REASONING = auto()
    ANSWER = auto()


def closing_text(tags: Tags) -> str:
    """Return what a model writes between the end of its reasoning and what follows that."""
    if tags == channels.TAGS:
        return channels.END + channels.START
    return f"\n{tags[1]}\n\n" if tags[1].startswith("</") else tags[1]


def continued_text(tags: Tags | None, prompt: str, reasoning: str, content: str) -> str:
    """Return the start of a reply that is to be continued, as the model would have written it.

    `prompt` asks for a new reply, and may have opened or closed the reasoning.
    """
    if not tags:
        return content
    is_open = prompt.rstrip().endswith(tags[0])
    if content.lstrip().startswith(tags[0]):
        return content.lstrip().removeprefix(tags[0]) if is_open else content
    thought = reasoning if is_open else f"{tags[0]}{reasoning}"
    if not content:
        return thought if reasoning else ""
    is_closed = tags != channels.TAGS and prompt.rstrip().endswith(tags[1])
    before = thought + closing_text(tags) if is_open or (reasoning and not is_closed) else ""
    return before + channels.FINALS[0] * (tags == channels.TAGS) + content


def continued_phase(tags: Tags, reasoning: str, content: str) -> Phase | None:
    """Return the phase in which `continued_text` ends, or None if there is no such text."""
    if not content:
        return Phase.REASONING if reasoning else None
    is_open = content.lstrip().startswith(tags[0]) and tags[1] not in content
    return Phase.REASONING if is_open else Phase.ANSWER


class ReasoningSplitter:
    """This splits a streaming reply into reasoning, between tags such as <think>, and answer.

    `ReplyText` feeds it. It drops the tags, and the white space around the reasoning and before the
    answer. A reply with channels may have several sections of each kind, which become paragraphs.
    """

    def __init__(
        self,
        tags: Tags,
        prompt_end: str,
        *,
        constrained: bool = False,
        continued: Phase | None = None,
    ) -> None:
        """Set the starting `Phase` by whether `prompt_end` ends with one of the reasoning tags.

        A chat template may have opened the reasoning itself, or opened and closed it. `constrained`
        means that a grammar holds the reply, so that its final channel or its call runs to the end.
        `continued` is the phase of a reply whose start is in the prompt.
        """
        self._open, self._close = tags
        self._has_channels, self._constrained = tags == channels.TAGS, constrained
        # Any of these ends the section that is being read.
        self._ends: tuple[str, ...] = channels.MARKERS if self._has_channels else (self._close,)
        self.phase = Phase.UNDECIDED
        if continued:
            self.phase = continued
            self._ends = self._ends if continued == Phase.REASONING or self._has_channels else ()
        elif prompt_end.rstrip().endswith(self._open):
            self.phase = Phase.REASONING
        elif prompt_end.rstrip().endswith(self._close) and not self._has_channels:
            self.phase, self._ends = Phase.ANSWER, ()
        self._held = self._reasoning = self._answer = ""
        self._after_tag = self.phase == Phase.REASONING and not continued
        self._written: frozenset[Phase] = frozenset()

    def feed(self, new: str) -> tuple[str, str]:
        """Take more of the reply, and return the new text as the pair (reasoning, answer).

        Text that may be the start of a reasoning tag, or white space before one, is held back.
        """
        self._held += new
        decide = self._read_header if self._has_channels else self._read_opening
        while decide() if self.phase == Phase.UNDECIDED else self._read_section():
            pass
        return self._take_text()

    def finish(self) -> tuple[str, str]:
        """End the reply, and return the reasoning and answer that were held back."""
        in_header = self._has_channels and self.phase == Phase.UNDECIDED
        if self.phase == Phase.REASONING:
            self._write(self._held.rstrip())
        elif not (in_header and self._held.startswith(("<", "to="))):  # a cut header is dropped
            self._write(self._held)
        return self._take_text()

    def _read_opening(self) -> bool:
        """Decide whether the reply opens with reasoning, or return False if it is too early."""
        text = self._held.lstrip()
        if text.startswith(self._open):
            self._held = text.removeprefix(self._open)
            self.phase, self._after_tag = Phase.REASONING, True
        elif not self._open.startswith(text):
            self.phase, self._ends = Phase.ANSWER, ()
        return self.phase != Phase.UNDECIDED

    def _read_header(self) -> bool:
        """Take the phase from a message's header, or return False if it is not complete yet.

        A call goes on in the answer, in the spelling that `CallParser` reads. Without a grammar no
        tool was offered, so a call counts as reasoning. Text that is no header is the answer.
        """
        text = self._held = self._held.lstrip()
        end = text.find(channels.BODY, 0, channels.MAX_HEADER_CHARACTERS)
        if not text.startswith(channels.HEADER_STARTS):
            if any(start.startswith(text) for start in channels.HEADER_STARTS):
                return False
            self.phase = Phase.ANSWER
        elif end >= 0:
            channel, tool = channels.read_header(text[:end])
            self._held = text[end + len(channels.BODY) :]
            self.phase = Phase.REASONING if tool or channel == "analysis" else Phase.ANSWER
            if self._constrained and (tool or channel == "final"):
                self.phase, self._ends = Phase.ANSWER, ()
                self._held = (GPT_OSS.head(tool) if tool else "") + self._held
        elif len(text) < channels.MAX_HEADER_CHARACTERS:
            return False
        else:
            marker = next((each for each in channels.MARKERS if text.startswith(each)), "")
            self.phase, self._held = Phase.ANSWER, text.removeprefix(marker)
        self._after_tag = True
        return True

    def _read_section(self) -> bool:
        """Pass on the reasoning or answer that is certain, and return whether its section ended."""
        text = self._held.lstrip() if self._after_tag else self._held
        if self._after_tag and self.phase == Phase.ANSWER and not self._has_channels:
            while text.startswith(self._close):  # SmolLM3 closes twice after a tool's result
                text = text.removeprefix(self._close).lstrip()
            if self._close.startswith(text):
                self._held = text
                return False
        at, end = find_marker(text, self._ends)
        certain = text[:at].rstrip() if self.phase == Phase.REASONING else text[:at]
        self._write(certain)
        if not end:
            self._held = text[len(certain) :]
        elif self._has_channels:
            self.phase, self._held = Phase.UNDECIDED, text[at:]
        else:
            self.phase, self._held = Phase.ANSWER, text[at + len(end) :]
            self._ends, self._after_tag = (), True
        return bool(end)

    def _write(self, text: str) -> None:
        """Add text to the reasoning or the answer, after a blank line if it starts a section."""
        if not text:
            return
        if self._after_tag and self.phase in self._written:
            text = "\n\n" + text
        self._after_tag, self._written = False, self._written | {self.phase}
        if self.phase == Phase.REASONING:
            self._reasoning += text
        else:
            self._answer += text

    def _take_text(self) -> tuple[str, str]:
        """Return the reasoning and answer that were written since the last call."""
        written, self._reasoning, self._answer = (self._reasoning, self._answer), "", ""
        return written
