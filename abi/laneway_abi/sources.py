"""A model's source is a path, a name on the Hugging Face hub, or a name in an Ollama store."""

import os
import re
from pathlib import Path
from typing import NamedTuple

OLLAMA_PREFIX = "ollama:"
HUB_PREFIX = "hf.co/"
_HUB_SOURCE = re.compile(
    r"(?P<host>(?:https?://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repository>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})"
    r"(?::(?P<quant>(?!/)[^\s:]{1,200})"
    r"|(?(host)(?:/|/tree/main/?|/(?:blob|resolve)/main/(?P<file>[^\s:?]{1,200}\.gguf)(?:\?.*)?)?))",
    re.ASCII | re.IGNORECASE,
)


class HubName(NamedTuple):
    """This names a repository on the Hugging Face hub, and perhaps one of its GGUF files."""

    repository: str
    quant: str = ""  # the end of the file's name, such as Q4_K_M

    def __str__(self) -> str:
        """Return the name as repo or repo:quant."""
        return f"{self.repository}:{self.quant}" if self.quant else self.repository


def local_path(source: str) -> Path:
    """Return a model's source as a path, with a leading `~` expanded."""
    return Path(os.path.expanduser(source))  # noqa: PTH111  (Path raises for an unknown user)


def ollama_name(source: str) -> str | None:
    """Return the NAME[:TAG] of a source that is in an Ollama store, or None for any other source.

    A file or folder that is really called `ollama:NAME` comes first.
    """
    if source.startswith(OLLAMA_PREFIX) and not os.path.lexists(source):
        return source.removeprefix(OLLAMA_PREFIX)
    return None


def hub_name(source: str) -> HubName | None:
    """Return where on the hub a source is, or None for any other source.

    A file or folder that is really called so comes first.
    """
    return None if os.path.lexists(source) else parse_hub_name(source)


def parse_hub_name(text: str) -> HubName | None:
    """Read repo, repo:quant, either after `hf.co/`, or a page's address, without looking at files.

    Ollama's clients add the tag `:latest` to a name that has none, so that is no quant.
    """
    if text.startswith(OLLAMA_PREFIX) or not (found := _HUB_SOURCE.fullmatch(text)):
        return None
    quant = found["quant"] or found["file"] or ""
    if not (quant or found["host"]) and text.lower().endswith(".gguf"):
        return None
    return HubName(found["repository"], "" if quant.lower() == "latest" else quant)


def absolute_source(source: str) -> str:
    """Return a source in the one form that means the same in any working directory."""
    if on_hub := hub_name(source):
        return f"{HUB_PREFIX}{on_hub}"
    if ollama_name(source) is not None:
        return source.removesuffix(":latest")
    return os.path.abspath(local_path(source))  # noqa: PTH100  (Path would keep a "..")
