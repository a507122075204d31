"""The daemon sends a text process tasks, and gets one outcome for each."""

import datetime
from typing import Any

from msgspec import Struct

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.pooling import Pooling
from laneway_abi.processes.plans import InputMarks
from laneway_abi.protocol.options import Options, Tool
from laneway_abi.protocol.requests import Message, SourceFile
from laneway_daemon.text.notations import ParameterTypes
from laneway_daemon.text.reasoning import Phase
from laneway_daemon.text.tool_forms import ToolForm


class TextFile(Struct, frozen=True):
    """This entry of `Setup` says where, in the file descriptor that comes with it, a file lies."""

    name: str  # one of TEXT_FILES
    offset: int = 0
    size: int | None = None  # None for all of the descriptor's file


class Setup(Struct, tag=True):
    """The daemon sends this first to a text process, to say which model's tokenizer to load.

    A file descriptor comes with each of `files`. The answer is a `TextInfo`, or a `Refusal`.
    """

    origin: str = ""  # the folder or GGUF that `files` are from, for messages
    files: list[TextFile] = []
    gguf_paths: list[str] = []  # in place of `files`, for llama.cpp's tokenizer
    chat_template: str | None = None  # in place of the model's own


class EncodeText(Struct, tag=True):
    """This asks a text process to tokenize a raw prompt, and is answered with `Encoded`."""

    text: str
    limit: int | None  # more tokens than this are counted, and not sent
    add_special: bool = True
    parse_special: bool = True


class EncodeInfill(Struct, tag=True):
    """This asks a text process for a prompt to fill in the middle, as `Encoded`."""

    prefix: str
    suffix: str
    files: list[SourceFile]
    limit: int
    room: int | None = None  # the first files are dropped until it has no more tokens than this


class EncodeFragment(Struct, tag=True):
    """This asks a text process to tokenize a controller's text, and is answered with `Encoded`.

    The text continues a sequence, so no beginning-of-sequence token or leading space is added.
    """

    text: str


class EncodeChat(Struct, tag=True):
    """This asks a text process to apply the chat template and tokenize the resulting prompt.

    It is answered with `Encoded`, which has only the count if there are more than `limit` tokens.
    """

    messages: list[Message]
    limit: int
    date: datetime.date
    think: bool | None = None
    tools: list[Tool] = []
    variables: dict[str, Any] = {}
    continues: bool = False  # the last message is the start of the reply
    context: list[int] = []
    room: int | None = None  # old turns are dropped until it has no more tokens than this
    with_text: bool = False


class EncodeInputs(Struct, tag=True):
    """This asks a text process to tokenize an embedder's or a reranker's inputs.

    It is answered with `EncodedInputs`, or refused for the first input that is not usable.
    """

    inputs: list[str | list[int]]
    field: str  # with `first_index`, it names an input in an error
    first_index: int
    limit: int
    vocabulary: int
    truncate: bool
    pooling: Pooling
    prefix: str = ""  # goes before each text
    query: str | None = None  # the first text of each pair
    max_document_tokens: int | None = None  # in the second


class BuildGrammar(Struct, tag=True):
    """This asks a text process for the grammar that enforces a request's format and tools.

    It is answered with `BuiltGrammar`.
    """

    options: Options
    phase: Phase  # in which the reply starts


class Decode(Struct, tag=True):
    """This asks a text process to turn tokens into text, and is answered with `Decoded`.

    Control tokens are written out, as in <|im_end|>.
    """

    tokens: list[int]


class TextInfo(Struct, frozen=True, tag=True):
    """A text process answers `Setup` with this, so the daemon needs no tokenizer for replies.

    It holds each token's bytes, the special tokens, the reasoning tags and the sampling defaults.
    """

    fingerprint: str
    token_bytes: list[bytes]  # as they appear in a reply: control tokens are empty
    control_text: dict[int, str]  # what those stand for
    eos_tokens: list[int]
    defaults: SamplingDefaults
    tag_tokens: list[int]  # added tokens that are shaped like <tool_call>
    reasoning_tags: tuple[str, str] | None
    suppressed_tokens: list[int] = []  # these must never be drawn
    infill_ends: list[int] = []  # these end a reply that fills in the middle
    closing_tokens: list[int] = []  # these end the reasoning
    final_tokens: list[int] = []  # these then open the answer, for a model with channels
    confined: bool = False


class Encoded(Struct, tag=True):
    """A text process returns this for a tokenized text: its tokens, their count and its length.

    `tokens` is empty if `count` is over the `limit` that the daemon gave.
    """

    tokens: list[int]
    count: int
    characters: int
    dropped: int = 0  # messages or files
    text: str = ""  # if it was asked for


class EncodedInputs(Struct, tag=True):
    """A text process answers `EncodeInputs` with this: each input's tokens and its marks."""

    tokens: list[bytes]  # as 32-bit words, which cost the daemon's loop nothing to decode
    marks: list[InputMarks]


class BuiltGrammar(Struct, tag=True):
    """A text process answers `BuildGrammar` with this llguidance grammar, checked to compile.

    `tool_form` is the syntax of the reply's tool calls, or None if it may make none.
    """

    grammar: str
    tool_form: ToolForm | None  # if calls may be made
    parameter_types: dict[str, ParameterTypes] = {}  # by tool, if its strings are bare


class Decoded(Struct, tag=True):
    """A text process answers `Decode` with this, which holds the text of the tokens."""

    text: str


class Refusal(Struct, tag=True):
    """A text process sends this when a task or `Setup` fails, and the daemon raises its error."""

    code: str
    message: str
    field: str | None = None


Task = (
    EncodeText | EncodeInfill | EncodeFragment | EncodeChat | EncodeInputs | Decode | BuildGrammar
)
Outcome = TextInfo | Encoded | EncodedInputs | Decoded | BuiltGrammar | Refusal
