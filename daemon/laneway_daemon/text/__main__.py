"""The text process. It can be killed, which a thread stuck in a template could not be.

usage: python -m laneway_daemon.text FD

It answers a Setup, and then one task at a time.
"""

import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import tokenizers

from laneway_abi.errors import Error
from laneway_abi.processes import die_with_parent
from laneway_abi.requests import Message
from laneway_abi.wire import Wire
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.messages import (
    Decode,
    Decoded,
    EncodeChat,
    Encoded,
    EncodeText,
    Refusal,
    Setup,
    Task,
)

_MEMORY_LIMIT_BYTES = 2 * 2**30  # a template that builds a huge string fails, and not the machine


def _perform(codec: Codec, task: Task) -> Encoded | Decoded:
    match task:
        case Decode(tokens):
            return Decoded(codec.decode(tokens))
        case EncodeText(text):
            tokens = codec.encode(text)
        case EncodeChat(messages):
            tokens, text = codec.encode_chat(messages)
    fits = task.limit is None or len(tokens) <= task.limit
    return Encoded(tokens if fits else [], len(tokens), len(text))


def main(wire: Wire) -> None:
    frames = iter(wire)
    if (setup := next(frames, None)) is None:
        return
    try:
        codec = Codec(TextFiles(Path(msgspec.convert(setup, Setup).folder)))
        wire.send(codec.info())
    except Error as error:
        wire.send(Refusal(error.code, str(error)))
        return
    with suppress(Error):  # compile the template now, not under the first chat
        codec.encode_chat([Message("user", "Hello")])
    for fields in frames:
        try:
            wire.send(_perform(codec, msgspec.convert(fields, Task)))
        except Error as error:
            wire.send(Refusal(error.code, str(error)))


if __name__ == "__main__":
    die_with_parent()
    tokenizers.set_max_threads(1)  # the cores belong to the workers
    with suppress(ValueError):  # the limit is already lower
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    with suppress(ConnectionError):
        main(Wire(socket.socket(fileno=int(sys.argv[1]))))
