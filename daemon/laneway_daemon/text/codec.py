"""Turns prompts and chats into tokens, and tokens into text."""

import copy
import functools
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from tokenizers import AddedToken, CompiledTokenizer, Tokenizer

from laneway_abi.errors import Unavailable
from laneway_abi.requests import Message
from laneway_daemon.text.files import TextFiles
from laneway_daemon.text.messages import TextInfo
from laneway_daemon.text.pieces import token_bytes
from laneway_daemon.text.template import ChatTemplate


class Codec:
    def __init__(self, files: TextFiles) -> None:
        self._files = files
        try:
            self._tokenizer = Tokenizer.from_str(files.tokenizer_json)
            self._tokenizer.padding = self._tokenizer.truncation = None  # never cut silently
            self._compiled = self._tokenizer.compile()
        except ValueError as error:
            raise Unavailable(f"tokenizer.json cannot be loaded: {error}") from None
        self._template = ChatTemplate(files.template, files.special_tokens)
        self._markers = {
            added.content: token
            for token, added in self._compiled.added_tokens.items()
            if added.special
        }
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = secrets.token_hex(12)

    def info(self) -> TextInfo:
        table = token_bytes(self._tokenizer, self._compiled)
        named = self._compiled.token_to_id(self._files.special_tokens.get("eos_token", ""))
        ends = sorted(
            t for t in {*self._files.eos_tokens, named} if t is not None and 0 <= t < len(table)
        )
        for token in ends:
            table[token] = b""
        control = {token: self.decode([token]) for token in (*self._markers.values(), *ends)}
        return TextInfo(self._files.fingerprint, table, control, ends, self._files.defaults)

    def encode(self, text: str) -> list[int]:
        """A raw prompt's control markers are control tokens. It gets a BOS unless it has one."""
        bos = self._files.special_tokens.get("bos_token")
        return self._compiled.encode(
            text, add_special_tokens=not (bos and text.startswith(bos))
        ).ids

    def decode(self, tokens: list[int]) -> str:
        return self._compiled.decode(tokens, skip_special_tokens=False)

    def encode_chat(self, messages: Sequence[Message]) -> tuple[list[int], str]:
        """Only the template's own markers become control tokens; those in a message stay text.

        A message's markers pass through the template under a secret name. Then the two kinds swap,
        and a tokenizer that knows only the secret names encodes the whole prompt in one piece.
        """
        rendered = self._template.render([self._disguised(_fields(m)) for m in messages])
        if self._secret not in rendered:
            return self._compiled.encode(rendered, add_special_tokens=False).ids, rendered
        aliases = {self._alias(marker): marker for marker in self._markers}
        alias = re.compile(f"{self._secret}[0-9]+x")
        swapped = re.sub(
            f"{alias.pattern}|{self._marker.pattern}",
            lambda found: aliases.get(found[0]) or self._alias(found[0]),
            rendered,
        )
        compiled, real = self._aliased
        tokens = compiled.encode(swapped, add_special_tokens=False, encode_special_tokens=True).ids
        return [real.get(token, token) for token in tokens], alias.sub(
            lambda found: aliases[found[0]], rendered
        )

    def _alias(self, marker: str) -> str:
        return f"{self._secret}{self._markers[marker]}x"

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._disguised(item) for item in value]
        if isinstance(value, str):
            return self._marker.sub(lambda found: self._alias(found[0]), value)
        return value

    @functools.cached_property
    def _aliased(self) -> tuple[CompiledTokenizer, dict[int | None, int]]:
        """The tokenizer with the secret names added, and the real token for each of theirs."""
        added = self._compiled.added_tokens
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.add_tokens(
            [
                AddedToken(
                    self._alias(marker),
                    lstrip=added[t].lstrip,
                    rstrip=added[t].rstrip,
                    normalized=False,
                )
                for marker, t in self._markers.items()
            ]
        )
        compiled = tokenizer.compile()
        return compiled, {compiled.token_to_id(self._alias(m)): t for m, t in self._markers.items()}


def _fields(message: Message) -> dict[str, Any]:
    """As templates expect a message: its content as one string, and arguments as an object."""
    role = "system" if message.role == "developer" else message.role
    fields: dict[str, Any] = msgspec.to_builtins(message) | {"role": role, "content": message.text}
    for call in fields.get("tool_calls", ()):
        with suppress(ValueError, RecursionError):  # what a model wrote need not be JSON
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return fields
