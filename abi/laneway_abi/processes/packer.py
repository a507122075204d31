"""The daemon gives the packer one task on its standard input, and reads the outcome as JSON."""

import os
from typing import Any, Literal

import msgspec
from msgspec import Struct

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import EngineChoice, ModelSpec
from laneway_abi.pooling import Pooling
from laneway_abi.preset import Preset
from laneway_abi.processes.children import describe_exit, module_command
from laneway_abi.protocol.records import EngineName, ModelKind

PACKER_COMMAND = module_command("laneway_engine.checkpoint")
TEXT_FILES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
GGUF_CONTEXT = 32768  # the longest default window on llama.cpp, which takes its pool at once

CleanScope = Literal["everything", "model", "older revisions", "stale"]
Download = Literal["never", "missing", "newest"]


class Folders(Struct, frozen=True):
    """These are the folders that every task works in, besides the hub's own cache."""

    cache_dir: str
    extra_hub_cache: str | None = None  # it is only read


class Prepare(Struct, frozen=True, tag=True):
    """This task finds or downloads a model, and packs it. Its outcome is a `PackedModel`."""

    folders: Folders
    model: ModelSpec
    memory_bytes: int = 0  # a model that needs more is refused, unless this is 0
    process_bytes: int = 0  # what a model needs of that besides its weights
    download: Download = "missing"
    yields_cpu: bool = False  # it downloads and packs at a low priority
    reports: bool = False  # progress goes to standard error as JSON `Progress`, and not as a bar


class Fetch(Prepare, frozen=True, tag=True):
    """This task only downloads a model. Its outcome is null."""


class Describe(Struct, frozen=True, tag=True):
    """This task reads the files that are here. Its outcome is a `ModelFacts` for each model."""

    folders: Folders
    models: list[ModelSpec]


class ListOllama(Struct, frozen=True, tag=True):
    """This task's outcome is the source, `ollama:NAME`, of each model in the Ollama stores."""


class Clean(Struct, frozen=True, tag=True):
    """This task deletes what Laneway wrote or downloaded, unless it is in use, kept or claimed.

    Stale packed weights always go. Its outcome is a list of `FreedFile`.
    """

    folders: Folders
    keep: list[ModelSpec]
    scope: CleanScope  # the second and the third are of `model`
    model: ModelSpec | None = None
    dry_run: bool = False


PackerTask = Prepare | Fetch | Describe | ListOllama | Clean


class PackedModel(Struct, frozen=True):
    """This outcome of `Prepare` says which engine runs a model, and from which files."""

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


class ModelFacts(Struct, frozen=True):
    """This holds what a model's files say of it. Most fields are as in `ModelSummary`."""

    problem: str = ""  # why they cannot be read, in which case the other fields are empty
    kind: ModelKind | None = None
    format: str = ""
    engine: EngineName | None = None
    quantisation: str = ""
    family: str = ""
    parameters: int = 0
    context: int = 0  # the longest that it may default to
    size_bytes: int = 0
    disk_bytes: int = 0
    digest: str = ""
    modified_s: float | None = None
    template: str = ""
    can_infill: bool = False
    preset: Preset = Preset()
    files: list[str] = []
    depends_on: dict[str, int] = {}  # the facts hold while these paths keep their `change_time`


def change_time(path: str | os.PathLike[str]) -> int:
    """Return when a file was last written or replaced, in nanoseconds, or 0 if it is not there."""
    try:
        return os.stat(path).st_ctime_ns  # noqa: PTH116
    except OSError:
        return 0


def read_packer_output(status: int, output: bytes, kind: Any = PackedModel) -> Any:
    """Return the packer's outcome as a `kind`, or raise Unavailable if it failed."""
    if status:
        raise Unavailable(
            output.decode(errors="replace").strip() or f"the packer {describe_exit(status)}"
        )
    return msgspec.json.decode(output, type=kind)
