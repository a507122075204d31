"""A GGUF's metadata becomes the text files that a safetensors checkpoint would have."""

import json
from collections.abc import Mapping
from typing import Any

from laneway_engine.checkpoint.gguf.tokenizer_kind import read_kind
from laneway_engine.checkpoint.gguf.vocabulary import ADDED_TYPES, GgufTokens, TokenType
from laneway_engine.contract import LoadError, Unsupported

_TEMPLATE_KEYS = {
    "default": "tokenizer.chat_template",
    "tool_use": "tokenizer.chat_template.tool_use",
}
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def check_tokenizer(metadata: Mapping[str, Any]) -> None:
    """Raise Unsupported if the native engine lacks a GGUF's kind of tokenizer. This is quick."""
    read_kind(metadata)


def text_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files, by name, that state a GGUF's tokenizer, templates and sampling defaults.

    Raise LoadError if the metadata is ill-typed or inconsistent. It is Unsupported if llama.cpp
    may still make something of the file.
    """
    # A warm start has no use for the tokenizers library.
    from laneway_engine.checkpoint.gguf.tokenizer_json import build_tokenizer

    kind = read_kind(metadata)
    tokens = GgufTokens(metadata, kind.pre_tokenizer)
    try:
        tokenizer = build_tokenizer(metadata, kind, tokens)
        compiled = tokenizer.compile()
    except ValueError as error:
        raise Unsupported(f"the GGUF's tokenizer cannot be built: {error}") from None
    named = {"bos_token": tokens.bos, "eos_token": tokens.eos, "pad_token": tokens.pad}
    with_text = set(TokenType) - {TokenType.UNUSED}
    config = {
        **{
            name: tokens.texts[t] if tokens.types[t] in ADDED_TYPES else compiled.decode([t])
            for name, t in named.items()
            if t is not None
        },
        "chat_template": _read_templates(metadata),
        # The rest are Laneway's own keys.
        "chat_bos_token_id": tokens.bos if kind.add_bos else None,
        "unused_token_ids": [t for t, each in enumerate(tokens.types) if each not in with_text],
        "fim_token_ids": tokens.fim,
    }
    generation = {
        **_read_sampling(metadata),
        "eos_token_id": sorted(tokens.ends),
        "suppress_tokens": sorted(tokens.suppressed),
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
        "generation_config.json": json.dumps(generation).encode(),
    }


def _read_templates(metadata: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return the chat templates as tokenizer_config.json lists them, or raise LoadError."""
    templates = []
    for name, key in _TEMPLATE_KEYS.items():
        if not isinstance(source := metadata.get(key, ""), str):
            raise LoadError(f"the GGUF's {key} is not a string")
        if source:
            text = source.encode(errors="surrogateescape").decode("utf-8-sig", "replace")
            templates.append({"name": name, "template": text})
    return templates


def _read_sampling(metadata: Mapping[str, Any]) -> dict[str, float | str]:
    """Return the sampling defaults by transformers' names, for the text process to check.

    A float keeps six decimals, as in llama.cpp, since float32 holds 0.7 as 0.699999988.
    """
    return {
        name: round(value, 6) if isinstance(value, float) else value
        for name, key in _SAMPLING_KEYS.items()
        if isinstance(value := metadata.get(key), int | float | str)
    }
