"""Each checkpoint is converted once, into a file in the cache of packed weights."""

import fcntl
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from laneway_abi.model_spec import WeightType
from laneway_engine.checkpoint.folder import read_json, shard_names
from laneway_engine.checkpoint.packed import FORMAT_VERSION, Layout, PackedWeights
from laneway_engine.contract import LoadError

Progress = Callable[[int, int], None]


def ensure_packed(
    folder: Path,
    weight_type: WeightType,
    cache_dir: Path,
    progress: Progress = lambda done, total: None,
) -> Path:
    """Return the path of a checkpoint's packed-weights file, writing it first if need be.

    The file is in `cache_dir`, where one process packs at a time. Raise LoadError if the checkpoint
    is unusable or the file cannot be written.
    """
    layout = Layout(read_json(folder / "config.json"), weight_type)
    path = cache_dir / f"{_cache_key(folder, layout)}-{weight_type}-v{FORMAT_VERSION}.weights"
    if _is_usable(path):
        return path
    # Only now, so that a warm start does not wait for NumPy.
    from laneway_engine.checkpoint.convert import write_packed
    from laneway_engine.checkpoint.tensors import Tensors

    tensors = Tensors(folder)
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with (cache_dir / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_usable(path):  # unless the last holder of the lock packed it
                write_packed(path, layout, tensors, progress)
    except OSError as error:
        raise LoadError(
            f"cannot write {layout.size:,} bytes of packed weights to {cache_dir}: {error.strerror}"
        ) from None
    return path


def _cache_key(folder: Path, layout: Layout) -> str:
    """Return the hash in a packed file's name, which changes when its checkpoint does.

    It covers the config, the graph, and each safetensors file's path, size and modification time.
    """
    shards = [(folder / name).resolve() for name in shard_names(folder)]
    stamps = [(str(s), s.stat().st_size, s.stat().st_mtime_ns) for s in shards if s.exists()]
    sources = json.dumps([layout.graph.digest(), stamps]).encode()
    return hashlib.sha256(layout.config_json + sources).hexdigest()[:24]


def _is_usable(path: Path) -> bool:
    """Return whether a packed file is there, whole and in this release's format."""
    with suppress(LoadError, OSError):
        PackedWeights.open(path)
        return True
    return False
