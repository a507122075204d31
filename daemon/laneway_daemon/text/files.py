"""A model's folder states its chat template, special tokens and sampling defaults."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from laneway_abi.errors import Unavailable
from laneway_daemon.text.generation_config import read_sampling_defaults, read_token_ids
from laneway_daemon.text.vocabulary import Conventions


class TextFiles:
    """This parses a checkpoint's tokenizer and config files, for `TokenizerJsonVocabulary`.

    It is given the files' bytes, which the packer has written if the model is a GGUF. It exposes
    `tokenizer_json`, `unused_tokens` and `conventions`, whose fingerprint hashes every file read.
    It raises Unavailable if a file is invalid or tokenizer.json is missing.
    """

    def __init__(self, folder: Path, contents: Mapping[str, bytes]) -> None:
        self._folder, self._contents = folder, contents
        self._digest = hashlib.sha256()
        self.tokenizer_json = self._read_text("tokenizer.json")
        if not self.tokenizer_json:
            raise Unavailable(f"{folder / 'tokenizer.json'} is missing or empty")
        model, generation = (
            self._read_json("config.json"),
            self._read_json("generation_config.json"),
        )
        config = self._read_json("tokenizer_config.json")
        named = self._read_json("special_tokens_map.json") | {k: v for k, v in config.items() if v}

        file_template = self._read_text("chat_template.jinja")
        try:
            templates = (
                {"default": file_template} if file_template else _read_inline_templates(config)
            )
        except msgspec.ValidationError as error:
            raise Unavailable(
                f"chat_template in {folder / 'tokenizer_config.json'}: {error}"
            ) from None
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named |= extra
        spelt = {
            name: _token_text(token) for name, token in named.items() if name.endswith("_token")
        }
        special_tokens = {name: text for name, text in spelt.items() if isinstance(text, str)}
        try:
            defaults = read_sampling_defaults(generation)
            eos_tokens = read_token_ids(model, "eos_token_id")
            if isinstance(text_model := model.get("text_config"), dict):
                eos_tokens |= read_token_ids(text_model, "eos_token_id")
            eos_tokens |= read_token_ids(generation, "eos_token_id")
            suppressed = read_token_ids(generation, "suppress_tokens")
            # The packer writes these two for a GGUF.
            chat_bos = min(read_token_ids(config, "chat_bos_token_id"), default=None)
            self.unused_tokens = read_token_ids(config, "unused_token_ids")  # they have no text
        except ValueError as error:
            raise Unavailable(
                f"the generation settings in {folder} are not valid: {error}"
            ) from None
        self.conventions = Conventions(
            self._digest.hexdigest(),
            templates,
            special_tokens,
            eos_tokens,
            defaults,
            suppressed,
            chat_bos if "bos_token" in special_tokens else None,
        )

    def _read_text(self, name: str) -> str:
        """Return a file's text, or "" if it is missing, and add it to the fingerprint."""
        try:
            text = self._contents.get(name, b"").decode("utf-8-sig")
        except UnicodeError as error:
            raise Unavailable(f"cannot read {self._folder / name} as UTF-8: {error}") from None
        self._digest.update(text.encode() + b"\0")
        return text

    def _read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a file, which is empty if the file is missing."""
        try:
            return msgspec.convert(json.loads(self._read_text(name) or "{}"), dict[str, Any])
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise Unavailable(f"{self._folder / name} is not a JSON object: {error}") from None


def _token_text(token: object) -> object:
    """Return a special token's text, which a config gives bare or as an object's `content`."""
    return token.get("content") if isinstance(token, dict) else token


class _NamedTemplate(msgspec.Struct):
    """This is one entry of `chat_template` in tokenizer_config.json, when that is a list."""

    name: str
    template: str


def _read_inline_templates(config: dict[str, Any]) -> dict[str, str]:
    """Return the chat templates that tokenizer_config.json holds, by name."""
    inline = msgspec.convert(config.get("chat_template") or [], str | list[_NamedTemplate])
    return {"default": inline} if isinstance(inline, str) else {t.name: t.template for t in inline}
