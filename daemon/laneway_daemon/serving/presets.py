"""A model's preset fills in what a request leaves out."""

from collections.abc import Sequence

from msgspec.structs import replace

from laneway_abi.preset import Preset
from laneway_abi.protocol.options import Options
from laneway_abi.protocol.requests import Message


def fill_options(options: Options, preset: Preset) -> Options:
    """Return a request's options, with the preset's value for each one that is not given.

    A request's stop strings replace the preset's. Those mark the end of the model's turn, so
    `ignore_eos` leaves them out too. A chain of `samplers` replaces the penalties.
    """
    names = ["seed", "max_tokens"]
    if options.samplers is None:
        names += ["presence_penalty", "frequency_penalty"]
    unset = {name: getattr(preset, name) for name in names if getattr(options, name) is None}
    defaults = {name: value for name, value in unset.items() if value is not None}
    if preset.stop and not (options.stop or options.ignore_eos):
        defaults["stop"] = list(preset.stop)
    return replace(options, **defaults) if defaults else options


def fill_chat(messages: Sequence[Message], preset: Preset) -> list[Message]:
    """Return a chat with the preset's messages in front, after the opening system message.

    That is the chat's own if it opens with one, and otherwise the preset's, if it has one.
    """
    if messages and messages[0].role in ("system", "developer"):
        return [messages[0], *preset.messages, *messages[1:]]
    system = [Message("system", preset.system)] if preset.system else []
    return [*system, *preset.messages, *messages]
