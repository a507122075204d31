"""The packer finds a model's files, chooses its engine, and packs it if that is the native one."""

from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from laneway_abi.extras import missing_extra
from laneway_abi.model_spec import EngineChoice, ModelSpec, ollama_name
from laneway_abi.processes.packer import GGUF_CONTEXT, PackedModel
from laneway_abi.protocol.records import ModelKind
from laneway_engine.checkpoint.cache import CacheUnusable, ensure_packed
from laneway_engine.checkpoint.folder import read_json
from laneway_engine.checkpoint.gguf.files import locate_gguf
from laneway_engine.checkpoint.hub import locate
from laneway_engine.checkpoint.layout import MOST_ON_DISK, Layout
from laneway_engine.checkpoint.packed import PackedWeights
from laneway_engine.checkpoint.progress import progress_bar
from laneway_engine.checkpoint.revisions import RevisionRecord
from laneway_engine.checkpoint.sentence_transformers import read_pooling
from laneway_engine.checkpoint.source import Checkpoint
from laneway_engine.checkpoint.tensors import SafetensorsCheckpoint
from laneway_engine.contract import LoadError, Unsupported

if TYPE_CHECKING:  # a warm start of safetensors does not wait for what only a GGUF needs
    from laneway_engine.checkpoint.gguf.container import GgufFile

_RUNS_NATIVELY = EngineChoice("native", "that engine can run this GGUF")
_POOLS_NATIVELY = EngineChoice("native", "only that engine embeds and reranks")


class TooLarge(LoadError):
    """A model's weights need more memory than the daemon may use."""


class _ConfigIsHere(LoadError):
    """This ends a download once the small files are in the folder that is its argument."""


class Preparation:
    """This is one run of the packer, which makes a model ready for its workers."""

    def __init__(self, model: ModelSpec, cache_dir: Path, memory_bytes: int, update: bool) -> None:
        """Take the arguments of `packer_command`. A `memory_bytes` of 0 sets no limit."""
        self._model, self._cache_dir = model, cache_dir
        self._memory_bytes, self._update = memory_bytes, update
        self._record = RevisionRecord(cache_dir, model.source)

    def run(self) -> PackedModel:
        """Find or download the model, pack it if need be, and return where it is.

        Raise LoadError if it is unusable or too large, or if the settings do not suit it.
        """
        _check_settings(self._model)
        if not self._model.is_gguf:
            packed = self._prepare_safetensors()
        elif (name := ollama_name(self._model.source)) is not None:
            packed = self._prepare_ollama(name)
        else:
            source, record = self._model.source, self._record
            parts = locate_gguf(source, self._check_file_size, record, update=self._update)
            packed = self._prepare_gguf(parts)
        # This comes last, so that a broken revision leaves the old one in use.
        self._record.save(updating=self._update)
        return packed

    def read_kind(self) -> ModelKind:
        """Return which kind of request the model takes, and pack nothing.

        No weights are downloaded. Raise LoadError as `run` does, or for a GGUF that is not here.
        """
        from laneway_engine.checkpoint.gguf.container import read_gguf
        from laneway_engine.checkpoint.gguf.pooling import read_gguf_kind
        from laneway_engine.checkpoint.ollama.model import locate_ollama

        def stop_download(folder: Path) -> None:
            raise _ConfigIsHere(folder)

        source, record = self._model.source, self._record
        if (name := ollama_name(source)) is not None:
            return read_gguf_kind(read_gguf(locate_ollama(name).weights))
        if self._model.is_gguf:
            parts = locate_gguf(source, self._check_file_size, record, update=False, download=False)
            return read_gguf_kind(read_gguf(parts))
        try:
            folder = locate(source, stop_download, record)
        except _ConfigIsHere as stop:
            (folder,) = stop.args
        pooling = read_pooling(folder, read_json(folder / "config.json"))
        return pooling.kind if pooling else "chat"

    def _prepare_safetensors(self) -> PackedModel:
        """Find or download a safetensors checkpoint, and pack it."""
        folder = locate(
            self._model.source,
            lambda folder: self._plan(SafetensorsCheckpoint(folder)),
            self._record,
            update=self._update,
        )
        packed = self._pack(SafetensorsCheckpoint(folder), f"Packing as {self._model.weights}")
        return replace(packed, folder=str(folder))

    def _prepare_ollama(self, name: str) -> PackedModel:
        """Prepare the GGUF of a model in an Ollama store, and add the model's preset."""
        from laneway_engine.checkpoint.gguf.container import read_gguf
        from laneway_engine.checkpoint.ollama.model import locate_ollama

        found = locate_ollama(name)
        self._check_file_size(_total_bytes(found.weights))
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
        self._check_size(_total_bytes(parts))
        check_for_llama_cpp()
        if self._model.engine == "native":
            raise LoadError(f"{choice.reason}; --engine auto would leave it to llama.cpp")
        _require_llama_cpp(choice)
        return PackedModel(choice, paths, _total_bytes(parts), GGUF_CONTEXT, gguf_files=paths)

    def _pack(self, checkpoint: Checkpoint, title: str) -> PackedModel:
        """Pack a checkpoint unless that has been done, under a progress bar with this title."""
        self._plan(checkpoint)
        with progress_bar(title) as progress:
            path = ensure_packed(checkpoint, self._model.weights, self._cache_dir, progress)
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

    def _plan(self, checkpoint: Checkpoint) -> None:
        """Raise LoadError if the native engine cannot run a checkpoint, or if it is too large."""
        self._check_size(Layout.plan(checkpoint, self._model.weights).least_bytes)

    def _check_file_size(self, file_bytes: int) -> None:
        """Raise TooLarge if a GGUF of this size could not run even if it were all experts."""
        self._check_size(file_bytes, MOST_ON_DISK)

    def _check_size(self, weights_bytes: int, share_on_disk: float = 0.0) -> None:
        """Raise TooLarge if weights of this size need more memory than the daemon may use."""
        if 0 < self._memory_bytes < weights_bytes * (1 - share_on_disk):
            raise TooLarge(
                f"it is too large for memory: its weights take {weights_bytes / 1e6:,.0f} MB, and "
                f"the daemon may use {self._memory_bytes / 1e6:,.0f} MB; choose a smaller model or "
                "weight type"
            )


def _check_settings(model: ModelSpec) -> None:
    """Raise LoadError, before any download, if the settings ask for an engine that cannot run."""
    choice, flag = model.settled_choice, model.llama_cpp_flag
    if model.engine == "native" and flag:
        raise LoadError(f"{flag} needs llama.cpp and a GGUF, so it cannot go with --engine native")
    if choice and choice.engine == "llama.cpp":
        if not model.is_gguf:
            raise LoadError(
                "llama.cpp runs only GGUF files, and this names a safetensors checkpoint; name a "
                "GGUF or repo:quant, or use --engine auto"
            )
        _require_llama_cpp(choice)


def _require_llama_cpp(choice: EngineChoice) -> None:
    """Raise LoadError, with the reason for choosing llama.cpp, if that is not installed."""
    if not find_spec("llama_cpp"):
        raise LoadError(f"{choice.reason}. Running it on {missing_extra('llama.cpp', 'gguf')}")


def _total_bytes(paths: list[Path]) -> int:
    """Return the sum of some files' sizes."""
    return sum(path.stat().st_size for path in paths)
