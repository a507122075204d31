"""The daemon and the `laneway` command run the packer, and read its output, in the same way."""

import json
from pathlib import Path

import msgspec
from msgspec import Struct

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import EngineChoice, ModelSpec
from laneway_abi.pooling import Pooling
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
KIND = "--kind"  # the packer's argument, to print only the model's kind, and pack nothing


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
    pooling: Pooling | None = None  # of an embedding model or a reranker
    pooled_width: int = 0  # the floats that such a model gives for each input


def packer_command(
    model: ModelSpec, cache_dir: Path, memory_bytes: int = 0, *flags: str
) -> list[str]:
    """Return the command line of the packer process, which downloads and converts a model.

    The packer refuses a model that needs more than `memory_bytes`, unless that is 0. The `flags`
    may be UPDATE or KIND.
    """
    arguments = [json.dumps(msgspec.to_builtins(model)), str(cache_dir), str(memory_bytes)]
    return module_command("laneway_engine.checkpoint", *arguments, *flags)


def read_packer_output(status: int, output: bytes) -> PackedModel:
    """Return the `PackedModel` that the packer printed, or raise `Unavailable` if it failed."""
    return msgspec.json.decode(checked_output(status, output), type=PackedModel)


def checked_output(status: int, output: bytes) -> bytes:
    """Return what the packer printed, or raise `Unavailable` with that if it failed."""
    if status:
        raise Unavailable(
            output.decode(errors="replace").strip() or f"the packer {describe_exit(status)}"
        )
    return output
