"""The codec needs the same things of a model's text, whether it is from a folder or a GGUF."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from laneway_abi.model_spec import SamplingDefaults


@dataclass(frozen=True)
class Conventions:
    """This holds a model's chat templates, special tokens and sampling defaults, for `Codec`.

    They are read from a checkpoint's config files or a GGUF's metadata.
    """

    fingerprint: str
    templates: dict[str, str]  # by name: "default", and perhaps "tool_use"
    special_tokens: dict[str, str]  # as templates name them, such as bos_token
    eos_tokens: set[int]
    defaults: SamplingDefaults
    suppressed_tokens: set[int]  # these must never be drawn
    chat_bos: int | None = None  # it must open every chat, whatever the template writes


class Vocabulary(Protocol):
    """This is the tokenizer interface through which `Codec` turns text into tokens and back.

    `TokenizerJsonVocabulary` implements it for the native engine, and `GgufVocabulary` for
    llama.cpp.
    """

    conventions: Conventions
    controls: Mapping[str, int]  # tokens that have no text in a reply
    added: Mapping[str, int]  # other tokens that are matched whole

    def token_bytes(self) -> list[bytes]:
        """Return the bytes of each token, which are empty for a control token."""

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Tokenize text, turning the text of each special token into that token.

        With `add_special`, the tokenizer also adds its usual tokens, such as beginning-of-sequence.
        """

    def encode_parts(self, parts: Sequence[str | int], markers: Mapping[str, int]) -> list[int]:
        """Tokenize a mix of token ids and strings, keeping special-token text in strings as text.

        `markers` maps the text of those special tokens to their ids.
        """

    def decode(self, tokens: list[int]) -> str:
        """Return the text of tokens, with control tokens written out, as in <|im_end|>."""
