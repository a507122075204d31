"""The daemon and the `laneway` command run the packer, and read its output, in the same way."""

import json
from pathlib import Path

import msgspec
from msgspec import Struct

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import EngineChoice, ModelSpec
from laneway_abi.preset import Preset
from laneway_abi.processes.children import describe_exit, module_command

TEXT_FILES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
GGUF_CONTEXT = 32768  # the longest default window on llama.cpp, which takes its pool at once
UPDATE = "--update"  # the packer's argument, to fetch the newest revision of a downloaded model


class PackedModel(Struct, frozen=True):
    """The packer prints this as JSON, to say which engine runs a model, and from which files.

    The daemon and `laneway pull` get it from `read_packer_output`.
    """

    choice: EngineChoice
    weights_files: list[str]  # that the engine maps: one of packed weights, or else `gguf_files`
    resident_bytes: int  # what serving it keeps in memory
    context: int  # the longest that it may default to
    pageable_bytes: int = 0  # of `resident_bytes`, the experts that may be left on disk instead
    folder: str | None = None  # of a safetensors checkpoint; it has the TEXT_FILES
    gguf_files: list[str] = []  # of a GGUF, in order
    # The offset and size of each of a GGUF's TEXT_FILES, within its packed weights.
    text_extents: dict[str, tuple[int, int]] = {}
    preset: Preset = Preset()


def packer_command(
    model: ModelSpec, cache_dir: Path, memory_bytes: int = 0, *, update: bool = False
) -> list[str]:
    """Return the command line of the packer process, which downloads and converts a model.

    The packer refuses a model that needs more than `memory_bytes`, unless that is 0. With `update`,
    a downloaded model moves to its newest revision, if Hugging Face answers.
    """
    arguments = [json.dumps(msgspec.to_builtins(model)), str(cache_dir), str(memory_bytes)]
    return module_command("laneway_engine.checkpoint", *arguments, *[UPDATE] * update)


def read_packer_output(status: int, output: bytes) -> PackedModel:
    """Return the `PackedModel` that the packer printed, or raise `Unavailable` if it failed."""
    if status:
        raise Unavailable(
            output.decode(errors="replace").strip() or f"the packer {describe_exit(status)}"
        )
    return msgspec.json.decode(output, type=PackedModel)
