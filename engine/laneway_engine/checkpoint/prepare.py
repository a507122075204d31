"""The packer finds a model's files, chooses its engine, and packs it if that is the native one."""

import fcntl
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from laneway_abi.extras import missing_extra
from laneway_abi.model_spec import EngineChoice, ModelSpec
from laneway_abi.processes.packer import GGUF_CONTEXT, PackedModel, Prepare
from laneway_abi.sources import absolute_source, hub_name
from laneway_engine.checkpoint.cache import CacheUnusable, ensure_packed
from laneway_engine.checkpoint.hub.repository import HubAccess
from laneway_engine.checkpoint.layout import MOST_ON_DISK
from laneway_engine.checkpoint.locate import ModelFiles, locate_model
from laneway_engine.checkpoint.locks import cleaning_lock
from laneway_engine.checkpoint.memory_limit import MemoryLimit, TooLarge
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.checkpoint.packed_files import delete_packed, delete_superseded
from laneway_engine.checkpoint.progress import Stages
from laneway_engine.checkpoint.source import Checkpoint
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError, Unsupported

if TYPE_CHECKING:  # a warm start of safetensors does not wait for what only a GGUF needs
    from laneway_engine.checkpoint.gguf.container import GgufFile
    from laneway_engine.checkpoint.ollama.model import OllamaModel

_RUNS_NATIVELY = EngineChoice("native", "that engine can run this GGUF")
_POOLS_NATIVELY = EngineChoice("native", "only that engine embeds and reranks")


class Preparation:
    """This is one run of the packer, which makes a model ready for its workers."""

    def __init__(self, task: Prepare) -> None:
        self._model, self._cache_dir = task.model, Path(task.folders.cache_dir)
        self._source = absolute_source(task.model.source)
        self._limit = MemoryLimit(task.memory_bytes, task.process_bytes)
        self._stages = Stages(task.reports, task.yields_cpu)
        self._access = HubAccess(task.folders, task.download, self._stages)

    def fetch(self) -> None:
        """Only download the model, or raise LoadError as `run` does."""
        if repository := self._locate().repository:
            repository.settle()

    def _locate(self) -> ModelFiles:
        """Find or download the model's files."""
        _check_settings(self._model)
        with cleaning_lock(self._cache_dir, fcntl.LOCK_SH):
            delete_packed(self._cache_dir, lambda _: False)  # the stale ones, which may make room
        return locate_model(self._model, self._access, self._limit)

    def run(self) -> PackedModel:
        """Find or download the model, pack it if need be, and return where it is.

        Raise LoadError if it is unusable or too large, or if the settings do not suit it.
        """
        files = self._locate()
        if files.folder:
            title = f"Packing as {self._model.weights}"
            packed = self._pack(SafetensorsCheckpoint(files.folder), title)
            packed = replace(packed, folder=str(files.folder))
        else:
            self._model = replace(self._model, source=str(files.gguf[0]))
            self._limit.check(_total_bytes(files.gguf), MOST_ON_DISK)
            ollama = files.ollama
            packed = self._prepare_ollama(ollama) if ollama else self._prepare_gguf(files.gguf)
        # These come last, so that a broken revision leaves the old one in use.
        if files.repository:
            files.repository.settle()
        if packed.choice.engine == "native":
            delete_superseded(Path(packed.weights_files[0]))
        return packed

    def _prepare_ollama(self, found: "OllamaModel") -> PackedModel:
        """Prepare the GGUF of a model in an Ollama store, and add the model's preset."""
        from laneway_engine.checkpoint.gguf.container import read_gguf

        preset = found.preset(gguf := read_gguf(found.weights))
        packed = self._prepare_gguf(found.weights, gguf, lambda: found.check_for_llama_cpp(gguf))
        return replace(packed, preset=preset)

    def _prepare_gguf(
        self,
        parts: list[Path],
        gguf: "GgufFile | None" = None,
        check_for_llama_cpp: Callable[[], None] = lambda: None,
    ) -> PackedModel:
        """Pack a GGUF for the native engine, or else leave it to llama.cpp if the settings allow.

        `gguf` is its header, if that has been read. A damaged file is never left to llama.cpp.
        """
        from laneway_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
        from laneway_engine.checkpoint.gguf.container import read_gguf
        from laneway_engine.checkpoint.gguf.pooling import read_gguf_kind

        paths, choice = list(map(str, parts)), self._model.settled_choice
        if choice and choice.engine == "llama.cpp":
            with suppress(LoadError):  # llama.cpp is the judge of a file that it is to run
                if read_gguf_kind(gguf := gguf or read_gguf(parts)) != "chat":
                    choice = _POOLS_NATIVELY
        if not choice or choice.engine == "native":
            try:
                checkpoint = GgufCheckpoint(gguf := gguf or read_gguf(parts))
                packed = self._pack(checkpoint, "Packing the GGUF")
                return replace(packed, choice=choice or packed.choice, gguf_files=paths)
            except (Unsupported, TooLarge, CacheUnusable) as obstacle:
                if gguf and read_gguf_kind(gguf) != "chat":
                    raise
                choice = EngineChoice("llama.cpp", f"the native engine cannot run it: {obstacle}")
        self._limit.check(_total_bytes(parts))
        check_for_llama_cpp()
        if self._model.engine == "native":
            raise LoadError(f"{choice.reason}; --engine auto would leave it to llama.cpp")
        _require_llama_cpp(self._model, choice)
        return PackedModel(choice, paths, _total_bytes(parts), GGUF_CONTEXT, gguf_files=paths)

    def _pack(self, checkpoint: Checkpoint, title: str) -> PackedModel:
        """Pack a checkpoint unless that has been done, under a progress bar with this title."""
        self._limit.plan(checkpoint, weights := self._model.weights)
        with self._stages.stage(title) as progress:
            path = ensure_packed(checkpoint, weights, self._cache_dir, progress, self._source)
        layout = PackedWeights.open(path).layout
        return PackedModel(
            self._model.settled_choice or _RUNS_NATIVELY,
            [str(path.resolve())],
            layout.resident_bytes,
            layout.graph.context,
            pageable_bytes=layout.resident_bytes - layout.least_bytes,
            text_extents=dict(layout.text_extents),
            pooling=layout.graph.pooling,
            pooled_width=layout.graph.output.width if layout.graph.pooling else 0,
        )


def _check_settings(model: ModelSpec) -> None:
    """Raise LoadError, before any download, if the settings ask for an engine that cannot run."""
    choice, flag = model.settled_choice, model.llama_cpp_flag
    if model.engine == "native" and flag:
        raise LoadError(f"{flag} needs llama.cpp and a GGUF, so it cannot go with --engine native")
    if choice and choice.engine == "llama.cpp":
        if not (model.is_gguf or hub_name(model.source)):
            raise LoadError(
                "llama.cpp runs only GGUF files, and this names a safetensors checkpoint; name a "
                "GGUF or repo:quant, or use --engine auto"
            )
        _require_llama_cpp(model, choice)


def _require_llama_cpp(model: ModelSpec, choice: EngineChoice) -> None:
    """Raise LoadError, with the reason for choosing llama.cpp, if that is not installed."""
    if not find_spec("llama_cpp"):
        advice = missing_extra("llama.cpp", "gguf", for_gpu=bool(model.gpu_layers))
        raise LoadError(f"{choice.reason}. Running it on {advice}")


def _total_bytes(paths: list[Path]) -> int:
    """Return the sum of some files' sizes."""
    return sum(path.stat().st_size for path in paths)
