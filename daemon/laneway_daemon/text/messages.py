"""The daemon sends a text process tasks, and gets one outcome for each."""

import datetime

from msgspec import Struct

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.protocol.options import Options, Tool
from laneway_abi.protocol.requests import Message
from laneway_daemon.text.reasoning import Phase
from laneway_daemon.text.tool_forms import ToolForm


class Setup(Struct, tag=True):
    """The setup is a text process's first message, and says which model to load.

    For a folder, it comes with a descriptor for each of the named files.
    """

    folder: str | None  # None for a GGUF
    files: list[str]  # names in the folder, or the paths of a GGUF's files


class EncodeText(Struct, tag=True):
    """This task tokenizes a raw prompt."""

    text: str
    limit: int | None  # more tokens than this are counted, and not sent


class EncodeFragment(Struct, tag=True):
    """This task tokenizes text from the middle of a sequence, with nothing put before it."""

    text: str


class EncodeChat(Struct, tag=True):
    """This task renders a chat through the model's template, and tokenizes the prompt."""

    messages: list[Message]
    limit: int
    date: datetime.date
    think: bool | None = None
    tools: list[Tool] = []


class BuildGrammar(Struct, tag=True):
    """This task writes and checks the grammar that a request's options ask for."""

    options: Options
    phase: Phase  # in which the reply starts


class Decode(Struct, tag=True):
    """This task turns tokens into text, with control tokens as their markers."""

    tokens: list[int]


class TextInfo(Struct, frozen=True, tag=True):
    """The text info answers a setup with all that the daemon needs to know of a vocabulary."""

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
    """This outcome is a tokenized text. Its `tokens` are empty if `count` is over the limit."""

    tokens: list[int]
    count: int
    characters: int


class BuiltGrammar(Struct, tag=True):
    """This outcome is a reply's grammar, which is known to compile."""

    grammar: str
    tool_form: ToolForm | None  # if calls may be made


class Decoded(Struct, tag=True):
    """This outcome is the text of some tokens."""

    text: str


class Refusal(Struct, tag=True):
    """A refusal carries the error with which a task or a setup failed."""

    code: str
    message: str
    field: str | None = None


Task = EncodeText | EncodeFragment | EncodeChat | Decode | BuildGrammar
Outcome = TextInfo | Encoded | Decoded | BuiltGrammar | Refusal
