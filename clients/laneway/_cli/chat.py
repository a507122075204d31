"""The chat of `laneway run` reads lines from a terminal, and carries out its slash commands."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

import laneway
from laneway._cli.replies import TerminalChat
from laneway._cli.session import show_model
from laneway._requests import Options, build_request
from laneway_abi import defaults
from laneway_abi.protocol.requests import Generate

_QUOTES = '"""'
_COMMAND = re.compile(r"(/[a-zA-Z]+|/\?)(?:\s+(.*))?", re.DOTALL)  # a path has more slashes
_SETTABLE = ("temperature", "top_k", "top_p", "min_p", "max_tokens", "seed", "think")
_HELP = f"""\
/clear             Forget the chat so far
/retry             Answer the last message again
/system [TEXT]     Set the system prompt, or with no TEXT go back to the model's own
/model [NAME]      Go on with another of the daemon's models, or list them
/set OPTION VALUE  Set {", ".join(_SETTABLE)}
/stats             Show or hide each reply's tokens and speed
/bye               Leave, as Ctrl-D does
For several lines, paste them, press Alt-Enter between them, or put them between two {_QUOTES}.
Ctrl-C stops a reply. The up arrow and Ctrl-R bring back earlier lines."""
_COMMANDS = re.findall(r"^/\w+", _HELP, re.MULTILINE)


def chat_on_terminal(chat: TerminalChat, *, keeps_history: bool) -> None:
    """Read messages from the terminal and print their replies, until Ctrl-D or /bye."""
    read_line = _line_reader(_open_history() if keeps_history else InMemoryHistory())
    _say("Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves.")
    while True:
        try:
            line = read_line("> ").strip()
            if command := _COMMAND.fullmatch(line):
                _carry_out(chat, command[1].lower(), command[2] or "")
            elif message := _read_quoted(line, read_line):
                chat.ask(message)
        except KeyboardInterrupt:
            _say("")
        except EOFError:
            return
        except laneway.Error as error:
            _say(f"laneway: {error}")


def _read_quoted(text: str, read_line: Callable[[str], str]) -> str:
    """Return a message. One that opens with three quotes goes on until a line ends with them."""
    if not text.startswith(_QUOTES):
        return text
    text = text.removeprefix(_QUOTES)
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + read_line("… ")
    return text.rstrip().removesuffix(_QUOTES).strip("\n")


def _carry_out(chat: TerminalChat, command: str, argument: str) -> None:
    """Carry out a slash command. To leave, it raises EOFError."""
    match command:
        case "/bye" | "/exit" | "/quit":
            raise EOFError
        case "/help" | "/?":
            _say(_HELP)
        case "/clear":
            chat.turns = []
        case "/retry" if chat.turns:
            earlier, chat.turns = chat.turns, chat.turns[:-2]
            try:
                chat.ask(earlier[-2]["content"])
            finally:
                chat.turns = max(chat.turns, earlier, key=len)  # if no new reply came
        case "/retry":
            _say("There is no message yet.")
        case "/system":
            chat.system = argument or None
        case "/model" if argument:
            model = show_model(chat.client, argument)
            if model.kind not in ("chat", None):
                raise laneway.InvalidRequest(f"{model.name} is not a chat model")
            chat.options["model"] = model.name
        case "/model":
            for each in chat.client.models():
                if each.kind == "chat":
                    _say(f"{'*' if each.name == chat.options['model'] else ' '} {each.name}")
        case "/set":
            chat.options = _with_option(chat.options, argument)
        case "/stats":
            chat.shows_stats = not chat.shows_stats
        case _:
            _say(f"There is no command {command}; /help lists them.")


def _with_option(options: Options, argument: str) -> Options:
    """Return options with the one that `/set` names changed, or raise InvalidRequest."""
    try:
        name, value = argument.lower().split()
        changed = {**options, name: json.loads(value)}
    except ValueError:
        name = ""
    if name not in _SETTABLE:
        raise laneway.InvalidRequest(
            f"write /set, then one of {', '.join(_SETTABLE)}, and a number, true, false or null"
        )
    build_request(Generate, changed, prompt="")  # which checks the value
    return cast(Options, changed)


def _line_reader(history: History) -> Callable[[str], str]:
    """Return a function that shows a prompt and reads an entry, with editing if it can be shown."""
    if not (screen := next((out for out in (sys.stderr, sys.stdout) if out.isatty()), None)):

        def read_plainly(prompt: str) -> str:
            print(prompt, end="", file=sys.stderr, flush=True)
            return input()

        return read_plainly
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # A Ctrl-D that was typed during a reply reaches the editor as a NUL.
    is_empty = Condition(lambda: not get_app().current_buffer.text)
    keys.add("c-@", filter=is_empty)(lambda event: event.app.exit(exception=EOFError))
    return PromptSession[str](
        history=history,
        key_bindings=keys,
        completer=WordCompleter([*_COMMANDS, "/help"], sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
        prompt_continuation="… ",
        output=create_output(screen),
    ).prompt


def _open_history() -> History:
    """Return the history in this user's state folder, or one in memory if that is read-only."""
    with suppress(OSError):
        (folder := defaults.state_dir()).mkdir(0o700, parents=True, exist_ok=True)
        (path := folder / "chat-history").touch(0o600)
        return FileHistory(path)
    return InMemoryHistory()


def _say(text: str) -> None:
    """Print something that is no reply."""
    print(text, file=sys.stderr)
