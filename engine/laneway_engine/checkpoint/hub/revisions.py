"""A record in the cache folder keeps each downloaded model at one commit of its repository.

The hub's own cache has one `refs/main` for a whole repository, and any download may move it.
"""

import fcntl
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from laneway_abi.sources import HubName
from laneway_engine.contract import LoadError


class Revision(Struct, frozen=True):
    """A revision names one commit of a Hugging Face repository, and a model's files in it.

    `RevisionRecord` stores it as JSON.
    """

    commit: str
    files: Annotated[list[str], Meta(min_length=1)]  # a GGUF's are in order
    version: Literal[1] = 1  # of the stored record


class RevisionRecord:
    """This reads and writes the JSON file that pins a downloaded model to one commit.

    `stored` is the `Revision` on disk, or None if the file is missing, damaged or of another
    version. The packer sets `chosen` and calls `save`.
    """

    def __init__(self, cache_dir: Path, name: HubName) -> None:
        repository, quant = name
        key = hashlib.sha256(f"{repository}:{quant.lower()}".encode(errors="replace"))
        self.path = cache_dir / "revisions" / f"{key.hexdigest()[:24]}.json"
        self.stored = self._read()
        self.chosen: Revision | None = None  # what `save` will store

    def save(self, *, updating: bool = False) -> None:
        """Write `chosen` to the record's file, unless another packer has changed it meanwhile.

        With `updating`, overrule the other packer. A failed write raises LoadError only when
        updating, and only if an old record would then keep the model at the old revision.
        """
        if self.chosen in (None, self.stored):
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_name("lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if updating or self._read() == self.stored:
                    scratch = self.path.with_name("partial")
                    scratch.write_bytes(msgspec.json.encode(self.chosen))
                    scratch.replace(self.path)
                    self.stored = self.chosen
        except OSError as error:
            if updating and self.stored:
                raise LoadError(
                    f"cannot record the new revision in {self.path.parent}: {error.strerror}"
                ) from None

    def _read(self) -> Revision | None:
        """Return the revision that the record's file holds, or None if it cannot be read."""
        with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
            return msgspec.json.decode(self.path.read_bytes(), type=Revision)
        return None
