"""The library's list of models, and when each name was last used, are JSON files in the state.

Several daemons may share them, so each change reads the file again under a lock.
"""

import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from laneway_abi.errors import InvalidRequest, Unavailable
from laneway_abi.processes.packer import change_time
from laneway_daemon.settings import MAX_MODELS, ModelSettings

FORMAT_VERSION = 1
_MOST_REMEMBERED = 4 * MAX_MODELS


class _Versioned(Struct):
    """This is all that every version of either file has."""

    version: int


class _Library(_Versioned):
    """This is the content of library.json. Its models are in the order of their first pull."""

    models: dict[str, ModelSettings] = {}


class _LastUse(_Versioned):
    """This is the content of last-use.json, with each name's time in seconds since the epoch."""

    used_s: dict[str, float] = {}


V = TypeVar("V", bound=_Versioned)


class LibraryStore:
    """This reads and changes the library's files in a state folder. A change blocks briefly."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir
        self.path, self._last_use = state_dir / "library.json", state_dir / "last-use.json"

    def stamp(self) -> tuple[int, int]:
        """Return a value that changes whenever the list of models does."""
        with suppress(OSError):
            return change_time(self.path), self.path.stat().st_ino
        return 0, 0

    def read(self) -> dict[str, ModelSettings]:
        """Return the models by name, or raise Unavailable if the file cannot be used."""
        return _read(self.path, _Library).models

    def change(self, edit: Callable[[dict[str, ModelSettings]], object]) -> None:
        """Let `edit` change the models in place, and store them. Raise an Error if that fails."""
        with self._locked():
            edit(models := self.read())
            if len(models) > MAX_MODELS:
                raise InvalidRequest(f"the library has its limit of {MAX_MODELS} models")
            _write(self.path, _Library(FORMAT_VERSION, models))

    def read_last_use(self) -> dict[str, float]:
        """Return when each name was last used, as far as that is known."""
        with suppress(Unavailable):
            return _read(self._last_use, _LastUse).used_s
        return {}

    def record_last_use(self, used_s: Mapping[str, float]) -> None:
        """Store when some names were last used, if that can be done."""
        with suppress(Unavailable, UnicodeError), self._locked():
            times = sorted([*self.read_last_use().items(), *used_s.items()], key=lambda it: it[1])
            _write(self._last_use, _LastUse(FORMAT_VERSION, dict(times[-_MOST_REMEMBERED:])))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other daemons from changing the files, and turn an OSError into Unavailable."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with (self._folder / "library.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise Unavailable(
                f"cannot write the library in {self._folder}: {error.strerror}"
            ) from None


def _read(path: Path, kind: type[V]) -> V:
    """Return a file's content, which is empty if there is no file, or raise Unavailable."""
    try:
        text = path.read_text("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) != FORMAT_VERSION:
            raise ValueError(f"it has version {version}, from another release of Laneway")
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return kind(FORMAT_VERSION)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Unavailable(f"cannot read the library {path}: {error}") from None


def _write(path: Path, content: _Versioned) -> None:
    """Replace a file in such a way that a crash leaves either the old one or the new."""
    scratch = path.with_suffix(".new")
    try:
        with scratch.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
