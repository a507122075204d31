"""`laneway run` sends its prompts and prints here. Only replies go to standard output."""

import re
import sys
from typing import TextIO

import laneway
from laneway._requests import Options

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TerminalChat:
    """This sends the prompts of `laneway run`, prints the replies, and remembers the chat so far.

    With `raw`, each prompt is continued on its own, with no chat template and no history.
    """

    def __init__(
        self,
        client: laneway.Client,
        options: Options,
        system: str | None,
        *,
        raw: bool,
        shows_stats: bool,
    ) -> None:
        self.client, self.options, self.system = client, options, system
        self.shows_stats, self._raw = shows_stats, raw
        self.turns: list[dict[str, str]] = []

    def ask(self, prompt: str) -> None:
        """Send a prompt, print the reply, and add both to the chat.

        KeyboardInterrupt stops the reply and is raised again, but what had come stays in the chat.
        """
        if not (prompt if self._raw else prompt.strip()):
            raise laneway.InvalidRequest(
                "the prompt is empty; give it as an argument or on standard input"
            )
        question, printed = {"role": "user", "content": prompt}, list[str]()
        if self._raw:
            stream = self.client.generate(prompt, **self.options)
        else:
            system = [] if self.system is None else [{"role": "system", "content": self.system}]
            stream = self.client.chat([*system, *self.turns, question], **self.options)
        show = _print_controlled_stream if self.options.get("controller") else _print_stream
        try:
            with stream:
                show(stream, printed)
            result = stream.result()
        except KeyboardInterrupt:
            if any(printed):
                self.turns += [question, {"role": "assistant", "content": "".join(printed)}]
            raise
        print(flush=True)
        self.turns += [question, {"role": "assistant", "content": result.text}]
        if self.shows_stats:
            print(_format_summary(result), file=sys.stderr)


def _print_stream(stream: laneway.Stream, printed: list[str]) -> None:
    """Print a reply as it comes: its reasoning to standard error, its text to standard output.

    Each piece of the text is added to `printed` too.
    """
    reasoned = False
    for delta in stream:
        print_safely(delta.reasoning, sys.stderr)
        reasoned |= bool(delta.reasoning)
        if reasoned and delta.text:
            print_safely("\n\n", sys.stderr)
            reasoned = False
        printed.append(delta.text)
        print_safely(delta.text, sys.stdout)


def _print_controlled_stream(stream: laneway.Stream, printed: list[str]) -> None:
    """Print a controller's log as it comes, and the reply once it has ended.

    The reply waits because a controller may backtrack, and what is printed cannot be taken back.
    """
    for delta in stream:
        print_safely(delta.log, sys.stderr)
    printed.append(stream.result().text)
    print_safely(printed[-1], sys.stdout)


def print_safely(text: str, file: TextIO) -> None:
    """Print and flush text. On a terminal, strip control characters, so a model cannot drive it."""
    print(
        _CONTROL_CHARACTERS.sub("", text) if file.isatty() else text, end="", file=file, flush=True
    )


def _format_summary(result: laneway.Result) -> str:
    """Return the line that follows a reply: its lengths, speed, finish reason and seed."""
    usage = result.usage
    from_disk = f", {usage.disk_cached_tokens} from disk" if usage.disk_cached_tokens else ""
    parts = [
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached{from_disk})",
        f"{usage.generated_tokens} tokens",
        f"first after {usage.queue_ms + usage.prefill_ms:.0f} ms",
    ]
    if usage.generated_tokens > 1 and usage.decode_ms:
        parts.append(f"{(usage.generated_tokens - 1) / usage.decode_ms * 1000:.0f} a second")
    return f"[{', '.join(parts)}, ended by {result.finish_reason}, seed {result.seed}]"
