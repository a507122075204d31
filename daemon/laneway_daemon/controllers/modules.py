"""A controller's module is uploaded in pieces, and then stored as OWNER/SHA-256.wasm."""

import asyncio
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from laneway_abi.errors import InvalidRequest, Overloaded, Unavailable
from laneway_abi.protocol.requests import UploadController

_MOST_UPLOADS = 8
_UPLOAD_TIMEOUT_S = 60.0


class PartialUploads:
    """This assembles WebAssembly modules in memory from `UploadController` requests.

    It holds at most `_MOST_UPLOADS` unfinished ones, each for `_UPLOAD_TIMEOUT_S` seconds.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._partial: dict[tuple[str, str], bytearray] = {}

    def add(self, piece: UploadController, owner: str) -> bytearray:
        """Append an upload's bytes if their offset comes next, and return the module so far.

        Raise InvalidRequest if the module is too large, or is complete with the wrong size or
        SHA-256. Raise Overloaded if too many uploads are under way.
        """
        if piece.size > self._limit_bytes:
            raise InvalidRequest.of_field(
                "controller",
                f"the module is {piece.size:,} bytes, and the limit is "
                f"{self._limit_bytes:,} (--controller-size)",
            )
        key = owner, piece.controller
        wasm = self._partial.get(key, bytearray())
        if piece.offset == len(wasm):
            wasm += piece.data
        if len(wasm) >= piece.size:
            self._partial.pop(key, None)
            if len(wasm) > piece.size or hashlib.sha256(wasm).hexdigest() != piece.controller:
                raise InvalidRequest.of_field(
                    "controller", "the pieces do not have that size and SHA-256"
                )
        elif key not in self._partial:
            if len(self._partial) >= _MOST_UPLOADS:
                raise Overloaded(f"{_MOST_UPLOADS} uploads are under way; try again shortly")
            self._partial[key] = wasm
            asyncio.get_running_loop().call_later(_UPLOAD_TIMEOUT_S, self._partial.pop, key, None)
        return wasm


class ModuleStore:
    """This keeps each user's uploaded WebAssembly controllers on disk, named by their SHA-256.

    Past the quota, a user loses the modules that were used longest ago. Its methods block, so
    `ControllerPlugin` calls them in a thread.
    """

    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self._folder, self._quota_bytes = folder, quota_bytes

    def touch(self, owner: str, controller: str) -> bool:
        """Mark a module as just used, and return whether it is stored."""
        with suppress(OSError):
            os.utime(self._path(owner, controller))
            return True
        return False

    def read(self, owner: str, controller: str) -> bytes:
        """Return the WebAssembly of the owner's module whose SHA-256 is `controller`.

        Raise Unavailable if it cannot be read. If it is damaged, delete it and raise
        InvalidRequest.
        """
        path = self._path(owner, controller)
        try:
            if hashlib.sha256(wasm := path.read_bytes()).hexdigest() == controller:
                return wasm
            path.unlink()
        except OSError as error:
            raise Unavailable(f"cannot read the controller {path}: {error.strerror}") from None
        raise InvalidRequest.of_field("controller", "its file was damaged; upload it again")

    def write(self, owner: str, controller: str, wasm: bytes) -> None:
        """Store a module atomically, deleting its owner's least recently used to fit the quota.

        Raise Unavailable if it cannot be written.
        """
        path = self._path(owner, controller)
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._make_room(path.parent, len(wasm))
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(wasm)
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(path)
        except OSError as error:
            raise Unavailable(f"cannot store a controller as {path}: {error.strerror}") from None

    def _make_room(self, folder: Path, size: int) -> None:
        """Delete a folder's least recently used modules until `size` more bytes fit the quota."""
        for path in sorted(folder.iterdir(), key=lambda each: -each.stat().st_mtime_ns):
            size += path.stat().st_size
            if size > self._quota_bytes:
                path.unlink()

    def _path(self, owner: str, controller: str) -> Path:
        """Return the file in which an owner's module with this hash is stored."""
        return self._folder / owner.replace(":", "-") / f"{controller}.wasm"
