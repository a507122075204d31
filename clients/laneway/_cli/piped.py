"""`laneway run` joins the prompt in its arguments to the text on its standard input."""

import os
import select
import sys

import laneway
from laneway_abi.protocol.frames import REQUEST_LIMIT_BYTES

_PATIENCE_S = 3.0


def gather_prompt(argument: str | None, *, use_stdin: bool | None) -> str | None:
    """Return the whole prompt, or None if there is none and the terminal is free for a chat.

    A script may leave a pipe open that it never writes to. So beside an `argument`, the wait for
    input is limited unless `use_stdin` is set.
    """
    if sys.stdin and sys.stdin.isatty() and not use_stdin:
        return argument
    if not sys.stdin or use_stdin is False:
        return argument or ""
    piped = _read_input(_PATIENCE_S if argument and not use_stdin else None)
    if not argument:
        return piped
    return f"{argument}\n\n{piped}" if piped.strip() else argument


def _read_input(patience_s: float | None) -> str:
    """Read standard input to its end, or until it has been silent for `patience_s`.

    Raise InvalidRequest if it is too long or not UTF-8.
    """
    data, fd = bytearray(), sys.stdin.fileno()
    while len(data) <= REQUEST_LIMIT_BYTES:
        if not select.select([fd], [], [], patience_s)[0]:
            using = f"with its first {len(data):,} bytes" if data else "without it"
            print(
                f"laneway: standard input gave nothing for {patience_s:g} s, so the prompt goes on "
                f"{using}; --stdin waits for it, and --no-stdin ignores it",
                file=sys.stderr,
            )
            break
        try:
            if not (piece := os.read(fd, 2**16)):
                break
        except OSError:  # as under nohup, which leaves it open only for writing
            break
        data += piece
    else:
        raise laneway.InvalidRequest(
            f"standard input is over the limit of {REQUEST_LIMIT_BYTES:,} bytes"
        )
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise laneway.InvalidRequest(f"standard input is not UTF-8 text ({error})") from None
