"""Uploaded modules: their pieces as they come, and then their files, as OWNER/SHA-256.wasm."""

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


class Uploads:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._partial: dict[tuple[str, str], bytearray] = {}

    def add(self, piece: UploadController, owner: str) -> bytearray:
        """The module so far. A piece that does not come next is ignored, and will be sent again."""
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


class Shelf:
    """Its methods block. Past its quota, a user loses the modules that were used longest ago."""

    def __init__(self, folder: Path, quota_bytes: int) -> None:
        self._folder, self._quota_bytes = folder, quota_bytes

    def touch(self, owner: str, controller: str) -> bool:
        """Whether it is there."""
        with suppress(OSError):
            os.utime(self._path(owner, controller))
            return True
        return False

    def read(self, owner: str, controller: str) -> bytes:
        path = self._path(owner, controller)
        try:
            if hashlib.sha256(wasm := path.read_bytes()).hexdigest() == controller:
                return wasm
            path.unlink()
        except OSError as error:
            raise Unavailable(f"cannot read the controller {path}: {error.strerror}") from None
        raise InvalidRequest.of_field("controller", "its file was damaged; upload it again")

    def write(self, owner: str, controller: str, wasm: bytes) -> None:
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
        for path in sorted(folder.iterdir(), key=lambda each: -each.stat().st_mtime_ns):
            size += path.stat().st_size
            if size > self._quota_bytes:
                path.unlink()

    def _path(self, owner: str, controller: str) -> Path:
        return self._folder / owner.replace(":", "-") / f"{controller}.wasm"
