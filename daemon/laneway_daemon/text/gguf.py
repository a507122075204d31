"""llama.cpp reads a GGUF's vocabulary and tokenizes with it. This needs the extra `gguf`."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int32, create_string_buffer

import llama_cpp
import msgspec

from laneway_abi.errors import Unavailable
from laneway_abi.llama import LlamaError, metadata, open_model
from laneway_daemon.text.generation_config import read_sampling_defaults
from laneway_daemon.text.vocabulary import Conventions

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufVocabulary:
    """This implements `Vocabulary` with llama.cpp's tokenizer, for a model in a GGUF file.

    A text process loads it without the weights. It raises Unavailable if the file cannot be loaded
    or has no tokenizer.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        path = os.path.realpath(paths[0])  # for messages
        try:
            self._model = open_model(paths, vocab_only=True)
        except LlamaError as error:
            raise Unavailable(str(error)) from None
        vocab = self._vocab = llama_cpp.llama_model_get_vocab(self._model)
        if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise Unavailable(f"{path} has no tokenizer")
        self._buffer = create_string_buffer(256)
        tokens = range(llama_cpp.llama_vocab_n_tokens(vocab))
        self._pieces = list(map(self._read_piece, tokens))
        self._attributes = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in tokens]
        spelt = self._join_pieces(self.encode("a", add_special=False))
        self._added_space = b" " if spelt.startswith(b" ") else b""  # before every text
        self.controls = self._tokens_with_attributes(_CONTROL)
        user_defined = self._tokens_with_attributes(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.added: Mapping[str, int] = {
            text: token for text, token in user_defined.items() if text not in self.controls
        }
        self.conventions = self._read_conventions(path)

    def token_bytes(self) -> list[bytes]:
        """Return the bytes of each token, which are empty for a control token."""
        pairs = zip(self._pieces, self._attributes, strict=True)
        return [b"" if attributes & _CONTROL else piece for piece, attributes in pairs]

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Tokenize text, turning the text of each special token into that token.

        With `add_special`, the tokenizer also adds its usual tokens, such as beginning-of-sequence.
        """
        return self._tokenize(text, add_special=add_special, parse_special=True)

    def encode_parts(self, parts: Sequence[str | int], markers: Mapping[str, int]) -> list[int]:
        """Tokenize a mix of token ids and strings, keeping special-token text in strings as text.

        Each string is encoded by itself. llama.cpp always matches an added token that is no control
        token, so strings are also split inside any such token in `markers`.
        """
        inside = [
            f"(?<={re.escape(m[0])})(?={re.escape(m[1:])})" for m in markers if m in self.added
        ]
        tokens = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
                continue
            if self._strips_space(parts[index - 1 : index], llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP):
                part = part.lstrip()
            if self._strips_space(parts[index + 1 : index + 2], llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP):
                part = part.rstrip()
            for text in re.split("|".join(inside) or "(?!)", part):
                tokens += self._tokenize(text, add_special=False, parse_special=False)
        return tokens

    def decode(self, tokens: list[int]) -> str:
        """Return the text of tokens, with control tokens written out, as in <|im_end|>.

        llama_detokenize is not used, since for some vocabularies it drops a space before
        punctuation.
        """
        return self._join_pieces(tokens).removeprefix(self._added_space).decode(errors="replace")

    def _join_pieces(self, tokens: list[int]) -> bytes:
        """Concatenate the bytes of tokens, with control tokens written out, as in <|im_end|>."""
        return b"".join(self._pieces[token] for token in tokens)

    def _strips_space(self, neighbour: Sequence[str | int], side: int) -> bool:
        """Return whether `neighbour` holds a token id that swallows adjacent white space.

        `side` is `LLAMA_TOKEN_ATTR_LSTRIP` or `LLAMA_TOKEN_ATTR_RSTRIP`.
        """
        return any(isinstance(part, int) and self._attributes[part] & side for part in neighbour)

    def _tokenize(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """Return llama_tokenize's tokens for a text, retrying with a larger buffer if needed."""
        data = text.encode()
        count = -(len(data) // 2 + 8)
        while count < 0:  # which says how much room it needs
            tokens = (c_int32 * -count)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), tokens, len(tokens), add_special, parse_special
            )
        return list(tokens[:count])

    def _read_piece(self, token: int) -> bytes:
        """Ask llama.cpp for one token's bytes. A control token is written out, as in <|im_end|>."""
        write = llama_cpp.llama_token_to_piece
        while (length := write(self._vocab, token, self._buffer, len(self._buffer), 0, True)) < 0:
            self._buffer = create_string_buffer(-length)
        return bytes(self._buffer.raw[:length])

    def _tokens_with_attributes(self, wanted: int) -> Mapping[str, int]:
        """Return the ids of the tokens that have any of the `wanted` attributes, by their text."""
        return {
            self._pieces[token].decode(errors="replace"): token
            for token, attributes in enumerate(self._attributes)
            if attributes & wanted and self._pieces[token]
        }

    def _read_conventions(self, path: str) -> Conventions:
        """Read the templates, special tokens and sampling defaults from the file's metadata."""
        model, vocab = self._model, self._vocab
        templates = {
            name: source.decode("utf-8-sig", "replace")
            for name, key in (("default", None), ("tool_use", b"tool_use"))
            if (source := llama_cpp.llama_model_chat_template(model, key))
        }
        named = {
            "bos_token": llama_cpp.llama_vocab_bos(vocab),
            "eos_token": llama_cpp.llama_vocab_eos(vocab),
            "pad_token": llama_cpp.llama_vocab_pad(vocab),
        }
        sampling = {
            name: metadata(model, f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()
        }
        try:
            defaults = read_sampling_defaults(sampling)
        except ValueError as error:
            raise Unavailable(f"the sampling settings in {path} are not valid: {error}") from None
        wants_bos = llama_cpp.llama_vocab_get_add_bos(vocab) and named["bos_token"] >= 0
        chat_bos = named["bos_token"] if wants_bos else None
        count = c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(vocab, byref(count))[: count.value]
        identity = [templates, self._pieces, defaults, suppressed, chat_bos]
        return Conventions(
            hashlib.sha256(msgspec.msgpack.encode(identity)).hexdigest(),
            templates,
            {name: self._pieces[t].decode(errors="replace") for name, t in named.items() if t >= 0},
            {t for t in range(len(self._pieces)) if llama_cpp.llama_vocab_is_eog(vocab, t)},
            defaults,
            set(suppressed),
            chat_bos,
        )
