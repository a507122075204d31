"""How the packer is run, and what it prints."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from laneway_abi.errors import Unavailable
from laneway_abi.processes.children import describe_exit, module_command

TEXT_FILES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
GGUF_CONTEXT = 32768  # the longest default window, since llama.cpp takes its whole pool at once


class PackedModel(Struct, frozen=True):
    folder: str | None  # has the TEXT_FILES. A GGUF has none
    weights_files: list[str]  # only a GGUF has several
    resident_bytes: int  # what serving it keeps in memory
    context: int  # the longest that it may default to

    @property
    def gguf_files(self) -> list[str]:
        return [] if self.folder else self.weights_files


def local_path(model: str) -> Path:
    return Path(os.path.expanduser(model))  # noqa: PTH111  (Path raises for an unknown user)


def names_gguf(model: str) -> bool:
    """A file of any name, or a hub id of the form repo:quant."""
    path = local_path(model)
    return not path.is_dir() and (path.exists() or path.suffix.lower() == ".gguf" or ":" in model)


def packer_command(model: str, weights: str, cache_dir: Path, memory_bytes: int = 0) -> list[str]:
    """Weights of more than `memory_bytes` are refused before a download, if it is not 0."""
    return module_command(
        "laneway_engine.checkpoint", model, weights, str(cache_dir), str(memory_bytes)
    )


def read_packer_output(status: int, output: bytes) -> PackedModel:
    """It prints a PackedModel as JSON, or else the reason why not."""
    if status:
        raise Unavailable(
            output.decode(errors="replace").strip() or f"the packer {describe_exit(status)}"
        )
    return msgspec.json.decode(output, type=PackedModel)
