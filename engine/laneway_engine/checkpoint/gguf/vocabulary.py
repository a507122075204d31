"""A GGUF's metadata lists its tokens, and llama.cpp's rules say which of them are special."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeVar, cast

import msgspec

from laneway_engine.checkpoint.gguf.pre_tokenizers import PreTokenizer
from laneway_engine.contract import LoadError, Unsupported

T = TypeVar("T")


class TokenType(IntEnum):
    """These are the values in `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# A token of one of these types is matched whole, and its text is written as it is.
ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)

# Files often leave these unmarked, so they are known by their text. Each ends a reply.
_END_TEXTS = (
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <turn|> <|tool_response> <end_of_turn> "
    "<end_of_utterance> <|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> "
    "<|return|> <|call|> <|calls|> <|flush|> <|eot|> <|ifm|im_end|> <\uff5cend▁of▁sentence\uff5c>"
)
# Each role in filling in the middle has the keys that may give its id, and its usual texts.
_FIM_ROLES = {
    "prefix": (
        "prefix fim_pre",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
        "<|code_prefix|> <|prefix|>",
    ),
    "suffix": (
        "suffix fim_suf",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
        "<|code_suffix|> <|suffix|>",
    ),
    "middle": (
        "middle fim_mid",
        "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
        "<|code_middle|> <|middle|>",
    ),
    "pad": ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    "repository": ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "separator": ("fim_sep", "<|file_sep|>"),
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as `surrogateescape` keeps it
_HARMONY_TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")  # kept in a reply


def read_key(metadata: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    """Return a value of the metadata, or None if it is missing.

    Raise LoadError if it is not of `kind`.
    """
    if key not in metadata:
        return None
    try:
        return msgspec.convert(metadata[key], kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LoadError(f"the GGUF's {key} is not valid: {error}") from None


class GgufTokens:
    """This holds a GGUF's tokens, with the types and the roles that llama.cpp gives them.

    `defaults` has the ids of BOS and EOS for a file that states none. The constructor
    raises LoadError if the metadata is ill-typed or inconsistent.
    """

    def __init__(self, metadata: Mapping[str, Any], defaults: PreTokenizer) -> None:
        self._metadata = metadata
        listed = read_key(metadata, "tokenizer.ggml.tokens", list[str])
        if not listed:
            raise LoadError("the GGUF's tokenizer.ggml.tokens is missing or empty")
        # llama.cpp reads each as a C string, and makes up a text for an empty one.
        self.texts = [text.partition("\0")[0] or f"[EMPTY_{n}]" for n, text in enumerate(listed)]
        self.ids = {text: token for token, text in enumerate(self.texts)}
        if len(self.ids) < len(self.texts):
            twice = next(text for token, text in enumerate(self.texts) if self.ids[text] != token)
            raise LoadError(f"the GGUF's tokenizer.ggml.tokens has {twice[:80]!r} more than once")
        if broken := next(filter(_UNDECODED_BYTE.search, self.texts), None):
            raise Unsupported(f"the token {broken[:80]!r} is not UTF-8")
        self.types = self._read_per_token("token_type", list[int], TokenType.NORMAL)
        self.bos = self.read_id(["bos"], defaults.default_bos)
        self.eos = self.read_id(["eos"], defaults.default_eos)
        self.pad = self.read_id(["padding"])
        self.fim = self._find_fim_tokens()
        self.ends = self._find_end_tokens()
        suppressed = read_key(metadata, "tokenizer.ggml.suppress_tokens", list[int]) or []
        self.suppressed = {token for token in suppressed if 0 <= token < len(self.texts)}

    def read_scores(self) -> list[float]:
        """Return each token's SentencePiece score. A higher one is merged sooner."""
        return self._read_per_token("scores", list[float], 0.0)

    def of_types(self, *types: int) -> list[int]:
        """Return the ids of the tokens that have one of these types."""
        return [token for token, kind in enumerate(self.types) if kind in types]

    def _read_per_token(self, name: str, kind: type[list[T]], default: T) -> list[T]:
        """Return a copy of an array with a value for each token, or else `default` for each."""
        count = len(self.texts)
        values = read_key(self._metadata, f"tokenizer.ggml.{name}", kind)
        if values is None:
            return [default] * count
        if len(values) < count:
            raise LoadError(
                f"the GGUF's tokenizer.ggml.{name} has {len(values)} values for {count} tokens"
            )
        return values[:count]

    def read_id(self, names: Sequence[str], default: int | None = None) -> int | None:
        """Return the first id of a token among the named keys and `default`, or None."""
        stated = [read_key(self._metadata, f"tokenizer.ggml.{n}_token_id", int) for n in names]
        return next(
            (t for t in (*stated, default) if t is not None and 0 <= t < len(self.texts)), None
        )

    def _retype(self, texts: Sequence[str], kind: TokenType) -> list[int]:
        """Give a type to those of these texts that are tokens, and return their ids."""
        found = [self.ids[text] for text in texts if text in self.ids]
        for token in found:
            self.types[token] = kind
        return found

    def _find_fim_tokens(self) -> dict[str, int]:
        """Return the fill-in-the-middle tokens by role. One found by text becomes a control."""
        found = {}
        for role, (keys, usual) in _FIM_ROLES.items():
            if (token := self.read_id(keys.split())) is not None:
                found[role] = token
            elif present := [text for text in usual.split() if text in self.ids]:
                (found[role],) = self._retype(present[:1], TokenType.CONTROL)
        return found

    def _find_end_tokens(self) -> set[int]:
        """Return the tokens that end a reply. Those found by text become control tokens."""
        ends = {
            *self._retype(_END_TEXTS.split(), TokenType.CONTROL),
            *(self.fim.get(role) for role in ("pad", "repository", "separator")),
            self.eos,
            self.read_id(["eot"]),
            self.read_id(["eom"]),
        } - {None}
        self._retype(_HARMONY_TEXTS, TokenType.USER_DEFINED)
        has = self.ids.keys()
        if has & {"<|call|>", "<|calls|>"} and has & {"<|return|>", "<|flush|>"}:
            # In the Harmony format, <|end|> closes only one of a reply's messages.
            ends -= {*self._retype(["<|end|>"], TokenType.USER_DEFINED)}
        if has & {"<|tool_response>", '<rfl:parameter name="'}:  # to these, </s> is a tag of HTML
            ends -= {*self._retype(["</s>"], TokenType.NORMAL)}
        return cast(set[int], ends)
