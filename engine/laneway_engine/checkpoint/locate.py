"""A model's source is turned into its files, which are downloaded if that is allowed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import TEXT_FILES
from laneway_abi.sources import HubName, hub_name, local_path, ollama_name
from laneway_engine.checkpoint.folder import INDEX, shard_names
from laneway_engine.checkpoint.gguf import files as gguf_files
from laneway_engine.checkpoint.hub.repository import HubAccess, Repository
from laneway_engine.checkpoint.memory_limit import MemoryLimit
from laneway_engine.checkpoint.sentence_transformers import (
    MODULES,
    SETTINGS_FILES,
    lacks_modules,
    module_files,
)
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError

if TYPE_CHECKING:  # a warm start of safetensors does not wait for these
    from laneway_engine.checkpoint.hub.download import Downloader
    from laneway_engine.checkpoint.ollama.model import OllamaModel

_SMALL_FILES = [*TEXT_FILES, *SETTINGS_FILES, INDEX]


class ModelFiles(NamedTuple):
    """This says where a model is: in a `folder` of safetensors, or in the parts of a `gguf`."""

    folder: Path | None
    gguf: list[Path]
    repository: Repository | None = None
    ollama: "OllamaModel | None" = None


class _OnlyGguf(LoadError):
    """A repository that was named without a quant holds GGUF files, and no safetensors."""


def locate_model(model: ModelSpec, access: HubAccess, limit: MemoryLimit) -> ModelFiles:
    """Return a model's files, or raise LoadError. One over the `limit` is not downloaded."""
    if (name := ollama_name(model.source)) is not None:
        from laneway_engine.checkpoint.ollama.model import locate_ollama

        found = locate_ollama(name)
        return ModelFiles(None, found.weights, ollama=found)
    if on_hub := hub_name(model.source):
        return _locate_on_hub(model, on_hub, access, limit)
    path = local_path(model.source)
    if model.is_gguf:
        return ModelFiles(None, gguf_files.checked_parts(path))
    if not path.is_dir():
        raise LoadError(f"there is no folder {path}")
    return ModelFiles(path.resolve(), [])


def _locate_on_hub(
    model: ModelSpec, name: HubName, access: HubAccess, limit: MemoryLimit
) -> ModelFiles:
    """Return the files of a repository's checkpoint, or of one of its GGUFs."""
    repository = Repository(name, access)
    of_gguf = Repository(name._replace(quant=name.quant or gguf_files.USUAL_QUANT), access)
    was_gguf = of_gguf.is_recorded and not repository.is_recorded
    if not (name.quant or model.needs_llama_cpp or was_gguf):
        with suppress(_OnlyGguf):
            checkpoint = _HubCheckpoint(
                lambda folder: limit.plan(SafetensorsCheckpoint(folder), model.weights).size
            )
            return ModelFiles(repository.obtain(checkpoint).folder, [], repository)
    gguf = gguf_files.HubGguf(of_gguf.name, limit, is_packed=not model.needs_llama_cpp)
    folder, files = of_gguf.obtain(gguf)
    return ModelFiles(None, gguf_files.checked_parts(folder / files[0]), of_gguf)


class _HubCheckpoint:
    """This `HubModel` lists and downloads a safetensors model's config, tokenizer and weights.

    `plan` gets the folder once the config is there. It returns the size of the packed weights, or
    raises to refuse the model before its weights are downloaded.
    """

    def __init__(self, plan: Callable[[Path], int]) -> None:
        self._plan = plan

    def files_in(self, snapshot: Path, *, guess: bool = False) -> list[str]:
        """Return config.json, tokenizer.json, the safetensors files and any modules' files.

        transformers downloads an encoder without modules.json. Only the hub can tell that from an
        encoder that has none, so it is a `guess` that the file is not needed.
        """
        configs, dense_weights = module_files(snapshot)
        names = ["config.json", "tokenizer.json", *shard_names(snapshot), *configs, *dense_weights]
        return names if guess or not lacks_modules(snapshot) else [*names, MODULES]

    def download(self, downloader: "Downloader") -> list[str]:
        """Download the checkpoint, its small files first, and return the names that it needs."""
        suffixes = {Path(name).suffix.lower() for name in downloader.offered}
        if ".gguf" in suffixes and not downloader.offered & {INDEX, "model.safetensors"}:
            raise _OnlyGguf
        snapshot = downloader.snapshot
        downloader.download(_SMALL_FILES)
        downloader.download(module_files(snapshot).configs)
        packed_bytes = self._plan(snapshot)
        downloader.download(self.files_in(snapshot), packed_bytes=packed_bytes)
        return self.files_in(snapshot, guess=True)
