"""A loaded model joins what is known about a model to the processes that run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from laneway_abi.model_spec import EngineChoice, ModelSpec, SamplingDefaults
from laneway_abi.pooling import Pooling
from laneway_abi.preset import Preset
from laneway_abi.processes.plans import EngineInfo, Spellings
from laneway_abi.protocol.records import ModelKind
from laneway_daemon.text.messages import TextInfo
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.pool import WorkerPool


@dataclass(frozen=True)
class LoadedModel:
    """This holds what a request needs of a model that has loaded.

    That is its spec, fingerprint, context length and vocabulary, with its `WorkerPool` and
    `TextService`. `ModelProcesses.load` makes it, and requests get it from `ModelRegistry.use`.
    """

    spec: ModelSpec
    choice: EngineChoice
    is_gguf: bool
    preset: Preset  # with the operator's own defaults laid over it
    fingerprint: str  # of all that decides a reply, but for the request
    context: int
    engine_info: EngineInfo
    text_info: TextInfo
    workers: WorkerPool
    text: TextService
    pooling: Pooling | None = None  # of an embedding model or a reranker
    pooled_width: int = 0

    @property
    def kind(self) -> ModelKind:
        """Return which kind of request the model takes."""
        return self.pooling.kind if self.pooling else "chat"

    @property
    def vocabulary_size(self) -> int:
        """Return the number of tokens that the model has logits for."""
        return self.engine_info.vocabulary

    @property
    def eos_tokens(self) -> list[int]:
        """Return the end-of-sequence tokens, with which the model ends a reply."""
        return self._tokens_with_logits(self.text_info.eos_tokens)

    @property
    def infill_ends(self) -> list[int]:
        """Return the tokens that also end a reply which fills in the middle."""
        return self._tokens_with_logits(self.text_info.infill_ends)

    @cached_property
    def suppressed_tokens(self) -> list[int]:
        """Return the tokens that the checkpoint says must never be drawn."""
        return self._tokens_with_logits(self.text_info.suppressed_tokens)

    @cached_property
    def sampling(self) -> SamplingDefaults:
        """Return each sampling default as the preset has it, or else as the checkpoint does."""
        return self.preset.sampling.over(self.text_info.defaults)

    @property
    def spellings(self) -> Spellings:
        """Return what a worker must know about the vocabulary to hold a reply to a grammar."""
        whole = self._tokens_with_logits(self.text_info.tag_tokens)
        return Spellings(self.text_info.token_bytes, whole, self.eos_tokens)

    def spell(self, token: int) -> bytes:
        """Return a token's bytes. A control token gives its name, such as `<|im_end|>`."""
        if token in self.text_info.control_text:
            return self.text_info.control_text[token].encode()
        return b"".join(self.text_info.token_bytes[token : token + 1])

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return tokens as they would read in a reply, where control tokens print nothing."""
        pieces = self.text_info.token_bytes
        spelt = b"".join(pieces[token] for token in tokens if token < len(pieces))
        return spelt.decode(errors="replace")

    def _tokens_with_logits(self, tokens: list[int]) -> list[int]:
        """Return those of `tokens` that are in the model's vocabulary.

        A tokenizer may know more tokens than the model has logits for.
        """
        return [token for token in tokens if token < self.vocabulary_size]
