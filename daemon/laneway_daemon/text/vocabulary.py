"""The codec needs the same things of a model's text, whether it is from a folder or a GGUF."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from laneway_abi.model_spec import SamplingDefaults


@dataclass(frozen=True)
class Conventions:
    """The conventions are what a checkpoint says about prompting and sampling its model."""

    fingerprint: str
    templates: dict[str, str]  # by name: "default", and perhaps "tool_use"
    special_tokens: dict[str, str]  # as templates name them, such as bos_token
    eos_tokens: set[int]
    defaults: SamplingDefaults
    suppressed_tokens: set[int]  # these must never be drawn
    chat_bos: int | None = None  # it must open every chat, whatever the template writes


class Vocabulary(Protocol):
    """A vocabulary turns one model's text into tokens and back."""

    conventions: Conventions
    controls: Mapping[str, int]  # tokens that have no text in a reply
    added: Mapping[str, int]  # other tokens that are matched whole

    def token_bytes(self) -> list[bytes]:
        """Return the bytes of each token, which are empty for a control token."""

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Tokenize text, with markers as their tokens. `add_special` adds the model's BOS."""

    def encode_parts(self, parts: Sequence[str | int], markers: Mapping[str, int]) -> list[int]:
        """Tokenize a mix of tokens and text, in which `markers` stay text."""

    def decode(self, tokens: list[int]) -> str:
        """Return the text of tokens, with control tokens as their markers."""
