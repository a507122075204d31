"""The messages between the daemon and its text process."""

import datetime

from msgspec import Struct

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.protocol.options import Options, Tool
from laneway_abi.protocol.requests import Message
from laneway_daemon.text.reasoning import Phase
from laneway_daemon.text.tool_forms import ToolForm


class Setup(Struct, tag=True):
    """For a folder, it comes with a descriptor for each of the named files."""

    path: str  # a checkpoint's folder, or a GGUF
    names: list[str] | None  # None for a GGUF


class EncodeText(Struct, tag=True):
    text: str
    limit: int | None  # more tokens than this are counted, and not sent


class EncodeFragment(Struct, tag=True):
    """Text from the middle of a sequence."""

    text: str


class EncodeChat(Struct, tag=True):
    messages: list[Message]
    limit: int
    date: datetime.date
    think: bool | None = None
    tools: list[Tool] = []


class BuildGrammar(Struct, tag=True):
    options: Options
    phase: Phase  # in which the reply starts


class Decode(Struct, tag=True):
    tokens: list[int]


class TextInfo(Struct, frozen=True, tag=True):
    fingerprint: str
    token_bytes: list[bytes]  # as they appear in a reply: control tokens are empty
    control_text: dict[int, str]  # what those stand for
    eos_tokens: list[int]
    defaults: SamplingDefaults
    tag_tokens: list[int]  # added tokens that are shaped like <tool_call>
    reasoning_tags: tuple[str, str] | None
    suppressed_tokens: list[int] = []  # these must never be drawn
    confined: bool = False


class Encoded(Struct, tag=True):
    tokens: list[int]
    count: int
    characters: int


class Built(Struct, tag=True):
    grammar: str
    tool_form: ToolForm | None  # if calls may be made


class Decoded(Struct, tag=True):
    text: str


class Refusal(Struct, tag=True):
    code: str
    message: str
    field: str | None = None


Task = EncodeText | EncodeFragment | EncodeChat | Decode | BuildGrammar
Outcome = TextInfo | Encoded | Decoded | Built | Refusal
