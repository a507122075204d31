"""A repository's files are downloaded into the hub's cache, in a way that can be resumed.

The hub's client starts every download from zero, and leaves a killed one's file behind. So the
contents are fetched here, and the client only links them into their commit's folder.
"""

import errno
import hashlib
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as client
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]
from msgspec.structs import replace

from laneway_engine.checkpoint.hub.cache_layout import repository_folder
from laneway_engine.checkpoint.hub.receipts import Receipt, Receipts
from laneway_engine.checkpoint.progress import Stages
from laneway_engine.contract import LoadError

_AT_ONCE = 8
_ATTEMPTS = 4  # in a row that get no further
_RETRY_S = 0.5
_SHA256 = re.compile(r"[0-9a-f]{64}")


class Interrupted(LoadError):
    """A download broke off, and another attempt may go on from there."""


class _RemoteFile(NamedTuple):
    """This is one file that is to be downloaded."""

    receipt: Receipt
    url: str
    size: int

    @property
    def bytes_here(self) -> int:
        """Return how much of the file has been downloaded."""
        for path in (self.receipt.blob, self.receipt.partial):
            with suppress(FileNotFoundError):
                return min(path.stat().st_size, self.size)
        return 0


class Downloader:
    """This lists a repository's newest commit, and downloads files of it.

    The constructor and the methods raise the errors of the hub's client, as well as LoadError.
    """

    def __init__(
        self, repository: str, receipts: Receipts | None, cache_dir: Path | None, stages: Stages
    ) -> None:
        self._repository, self._receipts = repository, receipts
        self._cache_dir, self._stages = cache_dir, stages
        # Some mirrors cannot list a commit's tree, but they all describe the newest commit.
        newest = client.HfApi().model_info(repository)
        self.commit = _checked_name(newest.sha)
        self.offered = {file.rfilename for file in newest.siblings or ()}
        self._folder = repository_folder(repository)
        self.snapshot = self._folder / "snapshots" / self.commit
        self.added: set[Path] = set()  # the files that were not here before

    def sizes(self, names: Iterable[str]) -> list[int]:
        """Return the size of each of the named files."""
        return [file.size for file in self._describe_all(names)]

    def read_start(self, name: str, size: int) -> bytes:
        """Return about the first `size` bytes of a file, without storing them."""
        url, headers = self._url(name), _headers() | {"Range": f"bytes=0-{size - 1}"}
        with client.get_session().stream("GET", url, headers=headers) as response:
            client.hf_raise_for_status(response)
            return next(response.iter_bytes(size), b"")

    def download(self, names: Iterable[str], *, packed_bytes: int | None = None) -> None:
        """Download those of the named files that are offered and are not here, several at a time.

        `packed_bytes` is given for the weights, and says how much more room packing them will take.
        Their progress is shown.
        """
        wanted = (name for name in self.offered.intersection(names))
        files = self._describe_all(sorted(n for n in wanted if not (self.snapshot / n).exists()))
        if not files:
            return
        done, total = {file: file.bytes_here for file in files}, sum(file.size for file in files)
        self._check_room(total - sum(done.values()), packed_bytes or 0)
        self.added |= {file.receipt.link for file in files}
        with self._stages.stage(f"Downloading {self._repository}") as progress:

            def report(file: _RemoteFile, size: int) -> None:
                done[file] = size
                if packed_bytes is not None:
                    progress(sum(done.values()), total)

            report(files[0], done[files[0]])
            with ThreadPoolExecutor(_AT_ONCE) as threads:
                list(threads.map(lambda file: self._obtain(file, report), files))

    def name_as_main(self) -> None:
        """Point `refs/main` at the commit, unless it leads to files that a program may be using."""
        ref = self._folder / "refs/main"
        if not (ref.exists() and (self.snapshot.parent / ref.read_text().strip()).exists()):
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(self.commit)

    def _url(self, name: str) -> str:
        """Return the address of a file of the commit."""
        return client.hf_hub_url(self._repository, name, revision=self.commit)

    def _describe_all(self, names: Iterable[str]) -> list[_RemoteFile]:
        """Ask the hub for each file's size and the name of its contents."""

        def describe(name: str) -> _RemoteFile:
            url, timeout_s = self._url(name), client.constants.HF_HUB_ETAG_TIMEOUT
            said = client.get_hf_file_metadata(url, timeout=timeout_s)
            if said.size is None or Path(name).is_absolute() or ".." in Path(name).parts:
                raise LoadError(f"the hub's description of {name!r} is not valid")
            receipt = Receipt(str(self._folder), self.commit, name, _checked_name(said.etag), True)
            return _RemoteFile(receipt, url, said.size)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(describe, names))

    def _check_room(self, download_bytes: int, packed_bytes: int) -> None:
        """Raise LoadError unless the disks have room for a download and its packed weights."""
        needed: Counter[int] = Counter()
        for folder, size in ((self._folder, download_bytes), (self._cache_dir, packed_bytes)):
            if folder and size:
                existing = next(path for path in (folder, *folder.parents) if path.exists())
                needed[disk := existing.stat().st_dev] += size
                if needed[disk] > (free := shutil.disk_usage(existing).free):
                    raise LoadError(
                        f"{self._repository} needs {needed[disk] / 1e6:,.1f} MB on the disk of "
                        f"{existing}, which has {free / 1e6:,.1f} MB free; `laneway prune` or "
                        "`laneway rm` may make room"
                    )

    def _obtain(self, file: _RemoteFile, report: Callable[[_RemoteFile, int], None]) -> None:
        """Download a file's contents unless they are here, and link them into the commit."""
        receipt = file.receipt
        for folder in (receipt.lock.parent, receipt.blob.parent, self.snapshot):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(receipt.lock):
            if not receipt.blob.exists():
                self._record(receipt)
                _fetch(file, lambda size: report(file, size))
                self._record(replace(receipt, blob_mtime_ns=receipt.partial.stat().st_mtime_ns))
                receipt.partial.replace(receipt.blob)
            elif not receipt.link.exists():
                modified_ns = receipt.blob.stat().st_mtime_ns
                self._record(replace(receipt, is_new_blob=False, blob_mtime_ns=modified_ns))
        client.hf_hub_download(self._repository, receipt.name, revision=self.commit)
        report(file, file.size)

    def _record(self, receipt: Receipt) -> None:
        """Store a receipt, if any are kept."""
        if self._receipts:
            self._receipts.write(receipt)


def _fetch(file: _RemoteFile, report: Callable[[int], None]) -> None:
    """Complete a file's partial download, and check it. A full disk leaves nothing of it."""
    path, furthest, failures = file.receipt.partial, 0, 0
    while True:
        try:
            with path.open("a+b") as partial:
                _append_rest(file, partial, report)
                _check_contents(file, partial)
                os.fsync(partial.fileno())
            return
        except Exception as error:  # the hub's client raises many unrelated kinds
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                path.unlink(missing_ok=True)
                raise LoadError(f"cannot write to {path.parent}: {error.strerror}") from None
            is_answer = isinstance(error, client.errors.HfHubHTTPError)
            if isinstance(error, OSError) and not (is_answer and _is_passing(error)):
                raise
            failures = 1 if file.bytes_here > furthest else failures + 1
            furthest = max(furthest, file.bytes_here)
            if failures == _ATTEMPTS:
                raise Interrupted(
                    f"the download of {file.receipt.name} stopped at {file.bytes_here:,} of "
                    f"{file.size:,} bytes ({error}); the next attempt goes on from there"
                ) from None
            time.sleep(_RETRY_S * (failures - 1))


def _is_passing(error: OSError) -> bool:
    """Return whether an answer of the hub's says that it is busy or broken for now."""
    assert isinstance(error, client.errors.HfHubHTTPError)
    return error.response.status_code >= 500 or error.response.status_code in (408, 429)


def _append_rest(file: _RemoteFile, partial: BufferedRandom, report: Callable[[int], None]) -> None:
    """Download what a partial file lacks."""
    if (size := partial.seek(0, os.SEEK_END)) >= file.size:
        return
    headers = _headers() | ({"Range": f"bytes={size}-"} if size else {})
    timeout_s = client.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with client.get_session().stream("GET", file.url, headers=headers, timeout=timeout_s) as reply:
        client.hf_raise_for_status(reply)
        if size and reply.status_code != 206:  # the server ignores ranges
            size = partial.truncate(0)
        for piece in reply.iter_bytes():
            if (size := size + partial.write(piece)) > file.size:
                break
            partial.flush()
            report(size)


def _check_contents(file: _RemoteFile, partial: BufferedRandom) -> None:
    """Raise ValueError unless a download is whole. One that is damaged is emptied first."""
    if (size := partial.seek(0, os.SEEK_END)) < file.size:
        raise ValueError("the connection ended early")
    partial.seek(0)
    is_damaged = size > file.size
    if _SHA256.fullmatch(etag := file.receipt.etag):  # as a large file's is
        is_damaged |= hashlib.file_digest(partial, "sha256").hexdigest() != etag
    if is_damaged:
        partial.truncate(0)
        raise ValueError("its contents do not match the hub's checksum")


def _headers() -> dict[str, str]:
    """Return the headers of a download. Compression would make a range mean other bytes."""
    return build_hf_headers(library_name="laneway") | {"Accept-Encoding": "identity"}


def _checked_name(name: str | None) -> str:
    """Return a commit or an etag, or raise LoadError if it cannot be a file's name."""
    if not name or not re.fullmatch(r"\w[\w.-]{0,127}", name):
        raise LoadError(f"the hub gave {name!r:.200} as the name of a commit or a file's contents")
    return name
