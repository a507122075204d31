"""The daemon and the `laneway` command run the packer, and read its output, in the same way."""

import json
from pathlib import Path

import msgspec
from msgspec import Struct

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import ModelSpec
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
UPDATE = "--update"  # the packer's argument, to fetch the newest revision of a downloaded model


class PackedModel(Struct, frozen=True):
    """A packed model is the packer's report of where a model's files are and what they need."""

    folder: str | None  # has the TEXT_FILES. A GGUF has none
    weights_files: list[str]  # only a GGUF has several
    resident_bytes: int  # what serving it keeps in memory
    context: int  # the longest that it may default to


def packer_command(
    model: ModelSpec, cache_dir: Path, memory_bytes: int = 0, *, update: bool = False
) -> list[str]:
    """Return the command that packs a model. It refuses one over a nonzero `memory_bytes`.

    With `update`, a downloaded model moves to its newest revision, if the hub answers.
    """
    arguments = [json.dumps(msgspec.to_builtins(model)), str(cache_dir), str(memory_bytes)]
    return module_command("laneway_engine.checkpoint", *arguments, *[UPDATE] * update)


def read_packer_output(status: int, output: bytes) -> PackedModel:
    """Return the model that the packer printed, or raise Unavailable with its reason."""
    if status:
        raise Unavailable(
            output.decode(errors="replace").strip() or f"the packer {describe_exit(status)}"
        )
    return msgspec.json.decode(output, type=PackedModel)
