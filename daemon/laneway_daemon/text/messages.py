"""The messages between the daemon and its text process."""

from msgspec import Struct

from laneway_abi.options import Count, Divisor, Fraction, Heat
from laneway_abi.requests import Message

FILE_NAMES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class Setup(Struct, tag=True):
    """Comes with a descriptor for each of the files that the folder has."""

    folder: str
    names: list[str]


class EncodeText(Struct, tag=True):
    text: str
    limit: int | None  # more tokens than this are counted, and not sent


class EncodeChat(Struct, tag=True):
    messages: list[Message]
    limit: int


class Decode(Struct, tag=True):
    tokens: list[int]


class SamplingDefaults(Struct, frozen=True):
    """From the model's generation_config.json."""

    do_sample: bool | None = None
    temperature: Heat | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Divisor | None = None


class TextInfo(Struct, frozen=True, tag=True):
    fingerprint: str
    token_bytes: list[bytes]  # as they appear in a reply: control tokens are empty
    control_text: dict[int, str]  # what those stand for
    eos_tokens: list[int]
    defaults: SamplingDefaults
    confined: bool = False


class Encoded(Struct, tag=True):
    tokens: list[int]
    count: int
    characters: int


class Decoded(Struct, tag=True):
    text: str


class Refusal(Struct, tag=True):
    code: str
    message: str


Task = EncodeText | EncodeChat | Decode
Outcome = TextInfo | Encoded | Decoded | Refusal
