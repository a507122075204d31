"""`laneway run` sends its prompts and prints here. Only replies go to standard output."""

import re
import sys
from typing import TextIO

import laneway
from laneway._requests import Options
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_prompt() -> str:
    """Return all of standard input, or raise `InvalidRequest` if it is too long or not UTF-8."""
    data = sys.stdin.buffer.read(REQUEST_LIMIT_BYTES + 1)
    if len(data) > REQUEST_LIMIT_BYTES:
        raise laneway.InvalidRequest(
            f"standard input is over the limit of {REQUEST_LIMIT_BYTES:,} bytes"
        )
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise laneway.InvalidRequest(f"standard input is not UTF-8 text ({error})") from None


class TerminalChat:
    """This sends the prompts of `laneway run`, prints the replies, and remembers the chat so far.

    With `raw`, each prompt is continued on its own, with no chat template and no history.
    """

    def __init__(
        self, client: laneway.Client, options: Options, system: str | None, *, raw: bool
    ) -> None:
        self._client, self._options, self._raw = client, options, raw
        self._system_messages = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def forget(self) -> None:
        """Drop the chat's turns so far, and keep the system prompt."""
        self._turns = []

    def ask(self, prompt: str) -> None:
        """Send a prompt, print the reply, and add both to the chat."""
        if not (prompt if self._raw else prompt.strip()):
            raise laneway.InvalidRequest(
                "the prompt is empty; give it as an argument or on standard input"
            )
        question = {"role": "user", "content": prompt}
        if self._raw:
            stream = self._client.generate(prompt, **self._options)
        else:
            stream = self._client.chat(
                [*self._system_messages, *self._turns, question], **self._options
            )
        with stream:
            (_print_controlled_stream if self._options.get("controller") else _print_stream)(stream)
        result = stream.result()
        print(flush=True)
        self._turns += [question, {"role": "assistant", "content": result.text}]
        if sys.stderr.isatty():
            print(_format_summary(result), file=sys.stderr)


def _print_stream(stream: laneway.Stream) -> None:
    """Print a reply as it comes: its reasoning to standard error, its text to standard output."""
    reasoned = False
    for delta in stream:
        _print_safely(delta.reasoning, sys.stderr)
        reasoned |= bool(delta.reasoning)
        if reasoned and delta.text:
            _print_safely("\n\n", sys.stderr)
            reasoned = False
        _print_safely(delta.text, sys.stdout)


def _print_controlled_stream(stream: laneway.Stream) -> None:
    """Print a controller's log as it comes, and the reply once it has ended.

    The reply waits because a controller may backtrack, and what is printed cannot be taken back.
    """
    for delta in stream:
        _print_safely(delta.log, sys.stderr)
    _print_safely(stream.result().text, sys.stdout)


def _print_safely(text: str, file: TextIO) -> None:
    """Print and flush text. On a terminal, strip control characters, so a model cannot drive it."""
    print(
        _CONTROL_CHARACTERS.sub("", text) if file.isatty() else text, end="", file=file, flush=True
    )


def _format_summary(result: laneway.Result) -> str:
    """Return the line that follows a reply: its length, speed, finish reason and seed."""
    usage = result.usage
    parts = [
        f"{usage.generated_tokens} tokens",
        f"first after {usage.queue_ms + usage.prefill_ms:.0f} ms",
    ]
    if usage.generated_tokens > 1 and usage.decode_ms:
        parts.append(f"{(usage.generated_tokens - 1) / usage.decode_ms * 1000:.0f} a second")
    return f"[{', '.join(parts)}, ended by {result.finish_reason}, seed {result.seed}]"


def chat_on_terminal(chat: TerminalChat) -> None:
    """Read a prompt from each line of the terminal and print its reply, until Ctrl-D.

    Ctrl-C stops a reply, and `/clear` forgets the chat so far.
    """
    import readline  # noqa: F401  (gives input() editing and history)

    print("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if sys.stdout.isatty() else "").strip()
            if line == "/clear":
                chat.forget()
            elif line:
                chat.ask(line)
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        except (laneway.InvalidRequest, laneway.ContextExceeded, laneway.Overloaded) as error:
            print(f"laneway: {error}", file=sys.stderr)
