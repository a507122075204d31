"""A confined text process answers a Setup, and then performs one task at a time.

A process can be killed, which a thread stuck in a template could not be.
"""

import os
import socket
from bisect import bisect_left
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from laneway_abi.errors import Error, InvalidRequest
from laneway_abi.protocol.requests import Message
from laneway_abi.protocol.wire import Wire
from laneway_daemon.text import channels
from laneway_daemon.text.codec import Codec
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.fragments import FragmentEncoder
from laneway_daemon.text.inputs import encode_inputs
from laneway_daemon.text.messages import (
    BuildGrammar,
    BuiltGrammar,
    Decode,
    Decoded,
    EncodeChat,
    Encoded,
    EncodedInputs,
    EncodeFragment,
    EncodeInfill,
    EncodeInputs,
    EncodeText,
    Refusal,
    Setup,
    Task,
    TextInfo,
)
from laneway_daemon.text.reasoning import closing_text
from laneway_daemon.text.tokenizer import TokenizerJsonVocabulary
from laneway_daemon.text.truncation import shorten_chat, shorten_context
from laneway_daemon.text.vocabulary import Vocabulary


def _perform_task(
    vocabulary: Vocabulary, codec: Codec, fragments: FragmentEncoder, task: Task
) -> Encoded | EncodedInputs | Decoded | BuiltGrammar:
    """Tokenize, decode or build a grammar as `task` asks, and return the message to send back."""
    match task:
        case Decode(tokens):
            return Decoded(codec.decode(tokens))
        case BuildGrammar(options, phase):
            return codec.build_grammar(options, phase)
        case EncodeInputs():
            assert isinstance(vocabulary, TokenizerJsonVocabulary), "only the native engine pools"
            return encode_inputs(vocabulary.compiled, task)
        case EncodeFragment(text):
            tokens = fragments.encode(text)
            return Encoded(tokens, len(tokens), len(text))
        case EncodeText(text):
            tokens = codec.encode(
                text, add_special=task.add_special, parse_special=task.parse_special
            )
            encoded = Encoded(tokens, len(tokens), len(text))
        case EncodeInfill():
            encoded = _encode_infill(codec, task)
        case EncodeChat():
            encoded = _encode_chat(codec, task)
    fits = task.limit is None or encoded.count <= task.limit
    return encoded if fits else replace(encoded, tokens=[])


def _encode_chat(codec: Codec, task: EncodeChat) -> Encoded:
    """Return a chat's prompt, without its oldest turns if it is over its room."""

    def encode(messages: list[Message]) -> tuple[list[int], str]:
        settings = task.think, task.tools, task.date, task.variables
        return codec.encode_chat(messages, *settings, continues=task.continues, context=context)

    context = task.context
    tokens, text = encode(kept := task.messages)
    if (room := task.room) and len(tokens) > room and context:
        context = shorten_context(context, len(tokens) - room, room)
        tokens, text = encode(kept)
    if room and len(tokens) > room:
        kept = shorten_chat(kept, room, lambda messages: len(encode(messages)[0]) <= room)
        tokens, text = encode(kept)
    dropped = len(task.messages) - len(kept) + (len(context) < len(task.context))
    return Encoded(tokens, len(tokens), len(text), dropped, text * task.with_text)


def _encode_infill(codec: Codec, task: EncodeInfill) -> Encoded:
    """Return a prompt to fill in the middle, without its first files if it is over its room."""

    def encode(dropped: int) -> list[int]:
        return codec.encode_infill(task.prefix, task.suffix, task.files[dropped:])

    tokens = encode(dropped := 0)
    if (room := task.room) and len(tokens) > room:
        dropped = bisect_left(range(len(task.files)), True, key=lambda n: len(encode(n)) <= room)
        tokens = encode(dropped)
    return Encoded(tokens, len(tokens), len(task.prefix), dropped)


def _text_info(codec: Codec, fragments: FragmentEncoder, *, confined: bool) -> TextInfo:
    """Return the codec's `TextInfo`, with the tokens that make a model stop reasoning."""
    info = replace(codec.info(), confined=confined)
    if tags := info.reasoning_tags:
        final = fragments.encode(channels.FINALS[0]) if tags == channels.TAGS else []
        return replace(
            info, closing_tokens=fragments.encode(closing_text(tags)), final_tokens=final
        )
    return info


def _load_vocabulary(wire: Wire, setup: Setup) -> Vocabulary:
    """Load the vocabulary from the files that came as descriptors, or else with llama.cpp."""
    if setup.gguf_paths:
        from laneway_daemon.text.gguf import GgufVocabulary  # it needs an extra

        return GgufVocabulary(setup.gguf_paths)
    contents = {}
    for file in setup.files:
        fd = wire.take_fd()
        size = os.fstat(fd).st_size if file.size is None else file.size
        contents[file.name] = os.pread(fd, size, file.offset)  # every text process shares fd
        os.close(fd)
    return TokenizerJsonVocabulary(TextFiles(Path(setup.origin), contents))


def serve(fd: int, confined: bool) -> None:
    """Run a text process's main loop on the socket `fd`, until the daemon closes it.

    Load the tokenizer that the first message, `Setup`, names, and then answer each task. An error
    is sent back as a `Refusal`. `confined` is only reported to the daemon.
    """
    wire = Wire(socket.socket(fileno=fd))
    frames = iter(wire)
    if (first := next(frames, None)) is None:
        return
    try:
        vocabulary = _load_vocabulary(wire, setup := msgspec.convert(first, Setup))
        codec, fragments = Codec(vocabulary, setup.chat_template), FragmentEncoder(vocabulary)
        wire.send(_text_info(codec, fragments, confined=confined))
    except Error as error:
        wire.send(Refusal(error.code, str(error), error.field))
        return
    with suppress(Error):  # compile the template now, not under the first chat
        codec.encode_chat([Message("user", "Hello")])
    for fields in frames:
        try:
            wire.send(_perform_task(vocabulary, codec, fragments, msgspec.convert(fields, Task)))
        except Error as error:
            wire.send(Refusal(error.code, str(error), error.field))
        except (RecursionError, MemoryError):
            reason = "the prompt or its schema is too large or too deeply nested"
            wire.send(Refusal(InvalidRequest.code, reason))
