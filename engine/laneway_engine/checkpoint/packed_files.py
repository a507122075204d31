"""The cache's files of packed weights are listed here, and those that are stale are deleted.

Each has a note beside it that says what it was packed from. A daemon holds a shared lock on the
ones that it serves. Any other file in the folder is left alone, since it may be a user's.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from laneway_abi.protocol.records import FreedFile
from laneway_engine.checkpoint.locks import is_in_use, lock_if_free, write_whole
from laneway_engine.checkpoint.packed import FORMAT_VERSION

LOCK, PARTIAL = "lock", "partial"  # the one process that holds the first may write the second
_SUFFIXES = (".weights", ".checked", ".origin")
_NAME = re.compile(r"[0-9a-f]{24}-(?P<type>\w+)-v(?P<version>\d+)")

FileStamps = list[tuple[str, int, int, str]]  # each file's path, size, mtime and sampled contents


class Origin(Struct, frozen=True):
    """This note beside a packed file names the model's source, and stamps the files it had."""

    source: str
    stamps: FileStamps
    version: Literal[1] = 1

    @property
    def files(self) -> set[Path]:
        """Return the files that were packed, with links resolved."""
        return {Path(path) for path, *_ in self.stamps}

    def has_changed(self) -> bool:
        """Return whether one of the files is gone, or has been written since."""
        for path, size, modified_ns, _ in self.stamps:
            try:
                status = Path(path).stat()
            except OSError as error:
                return isinstance(error, FileNotFoundError)
            if (status.st_size, status.st_mtime_ns) != (size, modified_ns):
                return True
        return False


class PackedFile(NamedTuple):
    """This is one file of packed weights in the cache, of which only the notes may be left."""

    path: Path
    weight_type: str
    version: int
    origin: Origin | None

    @property
    def is_stale(self) -> bool:
        """Return whether nothing could use the file again."""
        is_outdated = self.version < FORMAT_VERSION or not self.path.exists()
        return is_outdated or bool(self.origin and self.origin.has_changed())


def note_origin(path: Path, origin: Origin) -> None:
    """Write the note beside a packed file, unless it is there or the cache is read-only."""
    if _read_origin(path) != origin:
        with suppress(OSError, UnicodeError):
            write_whole(path.with_suffix(".origin"), msgspec.json.encode(origin))


def list_packed(cache_dir: Path) -> Iterator[PackedFile]:
    """Yield every packed file in a cache."""
    for stem in sorted(
        {path.stem for suffix in _SUFFIXES for path in cache_dir.glob(f"*{suffix}")}
    ):
        if found := _NAME.fullmatch(stem):
            path = cache_dir / f"{stem}.weights"
            yield PackedFile(path, found["type"], int(found["version"]), _read_origin(path))


def delete_packed(
    cache_dir: Path, is_unwanted: Callable[[PackedFile], bool], *, dry_run: bool = False
) -> list[FreedFile]:
    """Delete the packed files that are stale or unwanted, and what a killed packer left.

    One that is in use stays. Return what was deleted, or with `dry_run` what would be.
    """
    with lock_if_free(cache_dir / LOCK) as none_is_packing:
        doomed = [cache_dir / PARTIAL] * none_is_packing
        for packed in list_packed(cache_dir):
            if (packed.is_stale or is_unwanted(packed)) and not is_in_use(packed.path):
                doomed += map(packed.path.with_suffix, _SUFFIXES)
        freed = []
        for path in doomed:
            with suppress(OSError):
                size = path.stat().st_size
                if not dry_run:
                    path.unlink()
                if path.suffix not in _SUFFIXES[1:]:
                    freed.append(FreedFile(str(path), size))
    return freed


def delete_superseded(newest: Path) -> None:
    """Delete the stale files beside a packed file, and the earlier ones of its source and type."""

    def model_of(packed: PackedFile) -> tuple[str, str] | None:
        return (packed.origin.source, packed.weight_type) if packed.origin else None

    model = next(
        (model_of(each) for each in list_packed(newest.parent) if each.path == newest), None
    )
    delete_packed(
        newest.parent, lambda it: it.path != newest and bool(model and model_of(it) == model)
    )


def _read_origin(path: Path) -> Origin | None:
    """Return the note beside a packed file, or None if there is none that can be read."""
    with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(path.with_suffix(".origin").read_bytes(), type=Origin)
    return None
