"""What the codec needs of a model's text, whether that comes from a folder or from a GGUF."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from laneway_abi.model_spec import SamplingDefaults


@dataclass(frozen=True)
class Conventions:
    fingerprint: str
    templates: dict[str, str]  # by name: "default", and perhaps "tool_use"
    special_tokens: dict[str, str]  # as templates name them, such as bos_token
    eos_tokens: set[int]
    defaults: SamplingDefaults
    suppressed_tokens: set[int]  # these must never be drawn
    chat_bos: int | None = None  # it must open every chat, whatever the template writes


class Vocabulary(Protocol):
    conventions: Conventions
    controls: Mapping[str, int]  # tokens that have no text in a reply
    added: Mapping[str, int]  # other tokens that are matched whole

    def token_bytes(self) -> list[bytes]: ...

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Markers become their tokens. With `add_special`, a BOS is added if the model has one."""

    def encode_parts(self, parts: Sequence[str | int], markers: Mapping[str, int]) -> list[int]:
        """Text, in which `markers` stay text, and between it some of their tokens."""

    def decode(self, tokens: list[int]) -> str: ...
