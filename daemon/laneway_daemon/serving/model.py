"""What is known of a model once it is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from laneway_abi.processes.plans import EngineInfo, Spellings
from laneway_daemon.text.messages import TextInfo


@dataclass(frozen=True)
class Model:
    fingerprint: str  # of all that decides a reply, but for the request
    context: int
    engine: EngineInfo
    text: TextInfo

    @property
    def vocabulary(self) -> int:
        return self.engine.vocabulary

    @property
    def eos_tokens(self) -> list[int]:
        return self._drawable(self.text.eos_tokens)

    @property
    def spellings(self) -> Spellings:
        whole = self._drawable(self.text.tag_tokens)
        return Spellings(self.text.token_bytes, whole, self.eos_tokens)

    def spell(self, token: int) -> bytes:
        """A token's own bytes, a control token's too."""
        if token in self.text.control_text:
            return self.text.control_text[token].encode()
        return b"".join(self.text.token_bytes[token : token + 1])

    def text_of(self, tokens: Sequence[int]) -> str:
        """As they would read in a reply."""
        pieces = self.text.token_bytes
        spelt = b"".join(pieces[token] for token in tokens if token < len(pieces))
        return spelt.decode(errors="replace")

    def _drawable(self, tokens: list[int]) -> list[int]:
        """A tokenizer may have more tokens than the model has rows."""
        return [token for token in tokens if token < self.vocabulary]
