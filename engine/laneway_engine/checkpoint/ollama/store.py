"""An Ollama store is a folder of manifests, filed by name, and of blobs, filed by digest."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from laneway_abi.sources import OLLAMA_PREFIX, local_path
from laneway_engine.checkpoint.ollama.names import PUBLIC_HOSTS, ModelName
from laneway_engine.contract import LoadError

SERVICE_ROOT = Path("/usr/share/ollama/.ollama/models")
MAX_TEXT_BYTES = 4 << 20  # of a manifest, or of a blob that is read whole
_MANIFEST_TREES = ("manifests-v2", "manifests")  # Ollama looks in this order
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MAX_NAMES_SHOWN = 20


class Store:
    """This reads the manifests and blobs under one root folder.

    Its methods raise OSError for a file that cannot be read, and ValueError for a damaged one.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def manifests(self) -> Iterator[tuple[ModelName, Path]]:
        """Yield the name and path of every manifest, with those that Ollama prefers first."""
        for tree in _MANIFEST_TREES:
            for path in _descend(self.root / tree, [None] * len(ModelName._fields)):
                yield ModelName(*path.parts[-len(ModelName._fields) :]), path

    def find_manifest(self, name: ModelName) -> Path | None:
        """Return the path of a model's manifest, or None if the store has none of that name."""
        hosts = PUBLIC_HOSTS if name.host.lower() in PUBLIC_HOSTS else (name.host,)
        paths = (
            path
            for tree in _MANIFEST_TREES
            for host in hosts
            for path in _descend(self.root / tree, [host, *name[1:]])
        )
        return next(paths, None)

    def blob_path(self, digest: str) -> Path:
        """Return where the blob with this digest belongs, whether or not it is there."""
        if not (found := _DIGEST.fullmatch(digest)):
            raise ValueError(f"{digest[:100]!r} is not a SHA-256 digest")
        return self.root / "blobs" / f"sha256-{found[1]}"

    def check_blob(self, digest: str, size: int) -> Path:
        """Return the path of a large blob, after checking that it is readable and of this size."""
        path = self.blob_path(digest)
        if (actual := _size_of_file(path)) != size:
            raise ValueError(f"{path} has {actual:,} bytes, but its manifest says {size:,}")
        path.open("rb").close()
        return path

    def read_blob(self, digest: str) -> bytes:
        """Return the contents of a small blob, after checking them against its digest."""
        path = self.blob_path(digest)
        data = read_small_file(path)
        if not digest.lower().endswith(hashlib.sha256(data).hexdigest()):
            raise ValueError(f"the contents of {path} do not match its digest")
        return data


def read_small_file(path: Path) -> bytes:
    """Return a file's contents, or raise ValueError if it has over `MAX_TEXT_BYTES`."""
    if (size := _size_of_file(path)) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}")
    return path.read_bytes()


def find_model(name: ModelName) -> tuple[Store, Path]:
    """Return the first store that has a model, and the path of its manifest there.

    Raise LoadError if none has it. Raise OSError at a store that cannot be read, since a model of
    that name in a later store may be another one.
    """
    stores = [Store(root) for root in _roots()]
    for store in stores:
        if path := store.find_manifest(name):
            return store, path
    searched = ", ".join(str(store.root) for store in stores)
    raise LoadError(
        f"there is no Ollama model {name} in {searched}. {_describe_contents(stores, name)} "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to the store that has it"
    )


def list_sources() -> list[str]:
    """Return `ollama:NAME:TAG` for each model in the stores that can be read."""
    names = set()
    for root in _roots():
        with suppress(OSError):
            names |= {str(name) for name, _ in Store(root).manifests()}
    return [f"{OLLAMA_PREFIX}{name}" for name in sorted(names) if name.isprintable()]


def _roots() -> list[Path]:
    """Return the folders that may be stores: `OLLAMA_MODELS`, the user's and the service's."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")  # as Ollama reads it
    roots = [local_path(chosen).absolute()] if chosen else []
    return list(dict.fromkeys([*roots, local_path("~/.ollama/models"), SERVICE_ROOT]))


def _describe_contents(stores: list[Store], wanted: ModelName) -> str:
    """Return a sentence that lists the stores' models, with the other tags of `wanted` first."""
    names = sorted(
        {name for store in stores for name, _ in store.manifests()},
        key=lambda name: (name.model.lower() != wanted.model.lower(), str(name)),
    )
    shown = list(dict.fromkeys(map(str, names)))
    if not shown:
        return "No models are there."
    rest = f" and {more} more" if (more := len(shown) - _MAX_NAMES_SHOWN) > 0 else ""
    return f"These are there: {', '.join(shown[:_MAX_NAMES_SHOWN])}{rest}."


def _descend(folder: Path, parts: list[str | None]) -> Iterator[Path]:
    """Yield each path below a folder whose parts are these in any letter case, exact ones first.

    A part that is None stands for any name that is not hidden.
    """
    if not parts:
        yield folder
        return
    try:
        entries = sorted(folder.iterdir(), key=lambda path: (path.name != parts[0], path.name))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.name.lower() == (parts[0] or entry.name.lstrip(".")).lower():
            yield from _descend(entry, parts[1:])


def _size_of_file(path: Path) -> int:
    """Return a file's size. Raise ValueError for anything else, such as a pipe that would block."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a file")
    return status.st_size
