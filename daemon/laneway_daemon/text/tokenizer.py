"""The tokenizers library reads a model's tokenizer.json and tokenizes with it."""

import copy
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import tokenizers
from tokenizers import AddedToken, CompiledTokenizer, Tokenizer

from laneway_abi.errors import Unavailable
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.pieces import decoder_steps, token_bytes


class TokenizerJsonVocabulary:
    """This implements `Vocabulary` with the tokenizers library, from a model's tokenizer.json.

    A text process uses it for every model on the native engine. For a GGUF, the packer has written
    that file from the metadata.
    """

    def __init__(self, files: TextFiles) -> None:
        tokenizers.set_max_threads(1)  # the cores belong to the workers
        try:
            self._tokenizer = Tokenizer.from_str(files.tokenizer_json)
            self._tokenizer.padding = self._tokenizer.truncation = None  # never cut silently
            self.compiled = self._tokenizer.compile()
        except ValueError as error:
            raise Unavailable(f"tokenizer.json cannot be loaded: {error}") from None
        added = self.compiled.added_tokens.items()
        self.controls: Mapping[str, int] = {a.content: token for token, a in added if a.special}
        self.added: Mapping[str, int] = {a.content: token for token, a in added if not a.special}
        stated = files.conventions
        named = self.compiled.token_to_id(stated.special_tokens.get("eos_token", ""))
        self.conventions = (
            stated if named is None else replace(stated, eos_tokens={*stated.eos_tokens, named})
        )
        self._unused = files.unused_tokens
        # A byte-level decoder would take an added token such as "ü" for a single byte.
        byte_level = "ByteLevel" in decoder_steps(self._tokenizer)
        self._verbatim = {token: a.content for token, a in added if byte_level}
        self._secret = secrets.token_hex(12)
        self._with_secret_names: CompiledTokenizer | None = None

    def token_bytes(self) -> list[bytes]:
        """Return the bytes of each token, which are empty for a control or unused token."""
        table = token_bytes(self._tokenizer, self.compiled)
        for token in self._unused:
            if token < len(table):
                table[token] = b""
        return table

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Tokenize text, turning the text of each special token into that token.

        With `add_special`, the tokenizer also adds its usual tokens, such as beginning-of-sequence.
        """
        return self.compiled.encode(text, add_special_tokens=add_special).ids

    def encode_parts(self, parts: Sequence[str | int], markers: Mapping[str, int]) -> list[int]:
        """Tokenize strings mixed with the ids of special tokens, and return all the token ids.

        Text such as <|im_end|> in a string stays plain text. `markers` maps each special token's
        text to its id. It must have every id in `parts`, and be the same on every call. The parts
        are encoded as one text, since a tokenizer may put a space before each text that it is
        given.
        """
        tokenizer = self._with_secret_names = (
            self._with_secret_names or self._compile_with_secret_names(markers)
        )
        real = {
            tokenizer.token_to_id(self._secret_name_of(part)): part
            for part in parts
            if isinstance(part, int)
        }
        text = "".join(
            part if isinstance(part, str) else self._secret_name_of(part) for part in parts
        )
        tokens = tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True).ids
        return [real.get(token, token) for token in tokens]

    def decode(self, tokens: list[int]) -> str:
        """Return the text of tokens, with control tokens written out, as in <|im_end|>."""
        used = [token for token in tokens if token not in self._unused]
        return "".join(
            "".join(self._verbatim[token] for token in run)
            if verbatim
            else self.compiled.decode(list(run), skip_special_tokens=False)
            for verbatim, run in groupby(used, self._verbatim.__contains__)
        )

    def _secret_name_of(self, token: int) -> str:
        """Return the unguessable placeholder that stands for a special token in `encode_parts`."""
        return f"{self._secret}{token}x"

    def _compile_with_secret_names(self, markers: Mapping[str, int]) -> CompiledTokenizer:
        """Compile a copy of the tokenizer with a placeholder token for each token in `markers`.

        Those tokens are also all made special, so that `encode_parts` can treat their text as
        plain.
        """
        added = self.compiled.added_tokens
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.add_special_tokens([marker for marker in markers if marker in self.added])
        tokenizer.add_tokens(
            [
                AddedToken(
                    self._secret_name_of(t),
                    lstrip=added[t].lstrip,
                    rstrip=added[t].rstrip,
                    normalized=False,
                )
                for t in markers.values()
            ]
        )
        return tokenizer.compile()
