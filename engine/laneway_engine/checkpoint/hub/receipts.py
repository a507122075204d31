"""A receipt in the cache folder proves that Laneway downloaded a file into the hub's cache.

Other programs keep their downloads there too, so a file without a receipt is never deleted.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from laneway_abi.protocol.records import FreedFile
from laneway_engine.checkpoint.locks import is_in_use, lock_if_free, write_whole

_FOLDER = "downloads"


class Receipt(Struct, frozen=True):
    """This records one file of one commit, which is a link to a blob that commits may share."""

    repository_folder: str
    commit: str
    name: str
    etag: str
    is_new_blob: bool  # or else only the link is Laneway's
    blob_mtime_ns: int | None = None  # None until it is whole; another means another download
    version: Literal[1] = 1

    @property
    def link(self) -> Path:
        """Return the file's path in its commit's folder."""
        return Path(self.repository_folder, "snapshots", self.commit, self.name)

    @property
    def blob(self) -> Path:
        """Return the path of the file's contents."""
        return Path(self.repository_folder, "blobs", self.etag)

    @property
    def partial(self) -> Path:
        """Return the path of the contents while they are being downloaded."""
        return self.blob.with_name(f"{self.etag}.laneway.incomplete")

    @property
    def lock(self) -> Path:
        """Return the path of the lock that the hub's client takes to download the contents."""
        folder = Path(self.repository_folder)
        return folder.parent / ".locks" / folder.name / f"{self.etag}.lock"

    def is_valid(self) -> bool:
        """Return whether the blob is still the one that this receipt was written for."""
        return self.blob.exists() and self.blob.stat().st_mtime_ns == self.blob_mtime_ns


class Receipts:
    """This keeps the receipts of one repository's folder, and deletes files that have one."""

    def __init__(self, cache_dir: Path, repository_folder: Path) -> None:
        self.repository_folder = repository_folder
        self._stem = cache_dir / _FOLDER / _hashed(str(repository_folder))
        self._lock_fd: int | None = None

    @classmethod
    def of_all_repositories(cls, cache_dir: Path) -> list["Receipts"]:
        """Return the receipts of each repository that has any."""
        folders = {each.repository_folder for _, each in _read_all(cache_dir / _FOLDER, "*")}
        return [cls(cache_dir, Path(folder)) for folder in sorted(folders)]

    def hold(self) -> None:
        """Keep other processes from deleting the repository's files, for as long as this runs."""
        with suppress(OSError):
            if self._lock_fd is None:
                self._stem.parent.mkdir(parents=True, exist_ok=True)
                self._lock_fd = os.open(self._stem, os.O_RDWR | os.O_CREAT, 0o666)
                fcntl.flock(self._lock_fd, fcntl.LOCK_SH)

    def write(self, receipt: Receipt) -> None:
        """Store a receipt. Where that cannot be done, the file counts as another program's.

        One for only a link does not replace one for the same blob, as a killed packer may leave.
        """
        name = f"{self._stem.name}-{_hashed(str(receipt.link))}"
        earlier = (each for _, each in _read_all(self._stem.parent, name))
        if receipt.is_new_blob or not any(each.is_valid() for each in earlier):
            with suppress(OSError):
                write_whole(self._stem.with_name(f"{name}.json"), msgspec.json.encode(receipt))

    def delete(
        self,
        is_unwanted: Callable[[Receipt], bool],
        keep: Set[Path] = frozenset(),
        *,
        dry_run: bool = False,
    ) -> list[FreedFile]:
        """Delete the unwanted downloads, but not those in `keep`, nor any that are in use.

        A blob stays while any other link leads to it. Return what was deleted, or with `dry_run`
        what would be.
        """
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None
        with lock_if_free(self._stem) as is_free:
            stored = dict(_read_all(self._stem.parent, f"{self._stem.name}-*")) if is_free else {}
            doomed = {
                at: it
                for at, it in stored.items()
                if is_unwanted(it) and it.link not in keep and not is_in_use(it.blob)
            }
            links = {it.link for it in doomed.values() if it.is_valid()}
            others = set(self.repository_folder.glob("snapshots/*/**/*")) - links
            needed = {path.resolve() for path in (*others, *keep)}
            contents = {it.partial: it.partial for it in doomed.values() if it.partial.exists()}
            for receipt in doomed.values():
                if receipt.is_new_blob and receipt.is_valid() and receipt.blob not in needed:
                    contents[receipt.blob] = receipt.link
            freed = [FreedFile(str(name), path.stat().st_size) for path, name in contents.items()]
            if doomed and not dry_run:
                for path in (*links, *contents):
                    path.unlink(missing_ok=True)
                for at, receipt in doomed.items():
                    if not (receipt.is_new_blob and receipt.is_valid()):
                        at.unlink()
                        receipt.lock.unlink(missing_ok=True)
                kept = (it.commit for at, it in stored.items() if at not in doomed)
                self._remove_empty_folders({it.commit for it in doomed.values()}, next(kept, None))
        return freed

    def _remove_empty_folders(self, commits: set[str], kept: str | None) -> None:
        """Remove the folders of these commits if they have no file, and then the repository's.

        If `refs/main` led to one of them, it then leads to the commit `kept`.
        """
        folder = self.repository_folder
        for commit in commits:
            for inner, _, _ in os.walk(folder / "snapshots" / commit, topdown=False):
                with suppress(OSError):
                    Path(inner).rmdir()
        if not any(folder.glob("snapshots/*")) and not any(folder.glob("blobs/*")):
            shutil.rmtree(folder, ignore_errors=True)
            return
        with suppress(FileNotFoundError):  # the hub's tools call a ref to no folder corrupt
            main = (ref := folder / "refs/main").read_text().strip()
            if main in commits and not (folder / "snapshots" / main).exists():
                ref.unlink()
                if kept:
                    ref.write_text(kept)


def _read_all(folder: Path, pattern: str) -> Iterator[tuple[Path, Receipt]]:
    """Yield each receipt that can be read, with its path."""
    for path in folder.glob(f"{pattern}.json"):
        with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
            yield path, msgspec.json.decode(path.read_bytes(), type=Receipt)


def _hashed(text: str) -> str:
    """Return a short name for a path."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]
