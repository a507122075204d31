"""Each checkpoint is converted once, into a file in the cache of packed weights."""

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from laneway_abi.protocol.records import WeightType
from laneway_engine.checkpoint.integrity import is_intact, record_intact
from laneway_engine.checkpoint.layout import Layout
from laneway_engine.checkpoint.packed import FORMAT_VERSION
from laneway_engine.checkpoint.packed_files import LOCK, FileStamps, Origin, note_origin
from laneway_engine.checkpoint.progress import Progress
from laneway_engine.checkpoint.source import Checkpoint
from laneway_engine.contract import LoadError

# Raise this when a checkpoint would be packed into other values or text files, in the same layout.
_PACKER_REVISION = 1
_SAMPLES, _SAMPLE_BYTES = 8, 4096


class CacheUnusable(LoadError):
    """Packed weights cannot be read or written, as when the cache's disk is full or read-only."""


def ensure_packed(
    checkpoint: Checkpoint,
    weights: WeightType,
    cache_dir: Path,
    progress: Progress = lambda done, total: None,
    source: str = "",
) -> Path:
    """Return the path of a checkpoint's packed file, writing it if it is missing or damaged.

    The file is in `cache_dir`, where one process packs at a time. Raise LoadError if the checkpoint
    is unusable or changes meanwhile, or if the file cannot be written. `source` is for the file's
    `Origin`.
    """
    layout, stamps = Layout.plan(checkpoint, weights), stamp_files(checkpoint.files)
    path = packed_path(cache_dir, layout, stamps)
    _pack_unless_intact(path, layout, checkpoint, stamps, progress)
    note_origin(path, Origin(source, stamps))
    return path


def packed_path(cache_dir: Path, layout: Layout, stamps: FileStamps) -> Path:
    """Return where a checkpoint's packed file belongs, given the stamps of its files."""
    name = f"{_cache_key(layout, stamps)}-{layout.weight_type}-v{FORMAT_VERSION}.weights"
    return cache_dir / name


def _pack_unless_intact(
    path: Path, layout: Layout, checkpoint: Checkpoint, stamps: FileStamps, progress: Progress
) -> None:
    """Write a packed file under the cache's lock, unless it is there and undamaged."""
    cache_dir = path.parent
    try:
        if is_intact(path):
            return
    except OSError as error:
        raise CacheUnusable(f"cannot read packed weights from {path}: {error.strerror}") from None
    # Only now, so that a warm start does not wait for NumPy.
    from laneway_engine.checkpoint.convert import write_packed

    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with (cache_dir / LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if is_intact(path):  # the last holder of the lock packed it
                return
            if path.exists():
                print(f"{path} is damaged, so the model is packed again", file=sys.stderr)
                path.unlink()  # the disk need not have room for both
            check = partial(_check_unchanged, checkpoint, stamps)
            write_packed(path, layout, checkpoint, progress, before_rename=check)
            record_intact(path)
    except OSError as error:
        raise CacheUnusable(
            f"cannot write {layout.size:,} bytes of packed weights to {cache_dir}: {error.strerror}"
        ) from None


def stamp_files(files: Iterable[Path]) -> FileStamps:
    """Return a stamp for each of a checkpoint's files that is there.

    Each has a hash of a few pieces of its file. Two fine-tunes of one model have the same size, and
    some ways of copying give every file the same modification time.
    """
    stamps = []
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            offsets = (status.st_size * index // _SAMPLES for index in range(_SAMPLES))
            sample = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in offsets)
        digest = hashlib.sha256(sample).hexdigest()
        stamps.append((str(path.resolve()), status.st_size, status.st_mtime_ns, digest))
    return stamps


def _check_unchanged(checkpoint: Checkpoint, stamps: FileStamps) -> None:
    """Raise LoadError if one of a checkpoint's files has changed since it had these `stamps`."""
    if changed := sorted(set(stamps) - set(stamp_files(checkpoint.files))):
        raise LoadError(f"{changed[0][0]} changed while it was being packed; try again")


def _cache_key(layout: Layout, stamps: FileStamps) -> str:
    """Return the hash in a packed file's name, which changes when its checkpoint does.

    It covers the config, each matrix's type, the graph and the stamps of the checkpoint's files.
    """
    sources = json.dumps([_PACKER_REVISION, layout.graph.digest(), stamps]).encode()
    return hashlib.sha256(layout.table_json + sources).hexdigest()[:24]
