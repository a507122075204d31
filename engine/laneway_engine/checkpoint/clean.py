"""Disk space is freed by deleting what Laneway wrote or downloaded, and no model needs."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.claims import claimed_models
from laneway_abi.processes.packer import Clean, Folders
from laneway_abi.protocol.records import FreedFile
from laneway_abi.sources import absolute_source, hub_name
from laneway_engine.checkpoint.describe import find_files, inspect
from laneway_engine.checkpoint.hub.cache_layout import repository_folder
from laneway_engine.checkpoint.hub.receipts import Receipt, Receipts
from laneway_engine.checkpoint.locks import cleaning_lock, is_in_use
from laneway_engine.checkpoint.packed_files import PackedFile, delete_packed, list_packed
from laneway_engine.contract import LoadError

_UNREADABLE = (LoadError, OSError, UnicodeError)
_MOST_LINKS = 40  # as in Linux


def clean(task: Clean) -> list[FreedFile]:
    """Delete what is within a task's scope, and return what was deleted or would be."""
    cache_dir = Path(task.folders.cache_dir)
    with cleaning_lock(cache_dir, fcntl.LOCK_EX):
        models = (*task.keep, *claimed_models(cache_dir))
        needed = {replace(it, name="") for model in models for it in model.with_draft}
        files = {model: _files_of(model, task.folders) for model in needed}
        keep = set[Path]().union(*files.values())
        # Such a model may be in another hub cache, or on a disk that is not there just now.
        unseen = {absolute_source(model.source) for model in needed if not files[model]}
        for packed in list_packed(cache_dir):
            if (origin := packed.origin) and (origin.source in unseen or is_in_use(packed.path)):
                keep |= {packed.path, *origin.files}
                keep |= _files_of(ModelSpec("", origin.source), task.folders)
        return _delete(task, keep)


def _delete(task: Clean, keep: set[Path]) -> list[FreedFile]:
    """Delete the downloads and packed files that are in a task's scope, but not those in `keep`."""
    own = _files_of(task.model, task.folders) if task.model else set()
    resolved = {path.resolve() for path in own}

    def is_unwanted(packed: PackedFile) -> bool:
        if packed.path in keep or task.scope != "model":
            return packed.path not in keep and task.scope == "everything"
        assert task.model
        origin, source = packed.origin, absolute_source(task.model.source)
        return packed.path in own or bool(
            origin and (origin.source == source or origin.files <= resolved)
        )

    freed = []
    for receipts, is_in_scope in _downloads_in_scope(task, own):
        freed += receipts.delete(is_in_scope, keep, dry_run=task.dry_run)
    return freed + delete_packed(Path(task.folders.cache_dir), is_unwanted, dry_run=task.dry_run)


def _files_of(model: ModelSpec, folders: Folders) -> set[Path]:
    """Return the files of a model's source and its packed weights, as far as they can be found."""
    paths: set[Path] = set()
    with suppress(*_UNREADABLE):
        files = find_files(model, folders)
        in_folder = files.folder.rglob("*") if files.folder else ()
        for path in (*files.gguf, *(each for each in in_folder if not _is_gguf(each.name))):
            paths.update(_links_from(path))
        paths |= set(filter(None, [inspect(model, folders).packed]))
    return paths


def _links_from(path: Path) -> Iterator[Path]:
    """Yield a path, and each that it leads to as a symbolic link, with their folders resolved."""
    for _ in range(_MOST_LINKS):
        yield (path := path.parent.resolve() / path.name)
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _downloads_in_scope(
    task: Clean, own: set[Path]
) -> list[tuple[Receipts, Callable[[Receipt], bool]]]:
    """Return each repository that a task may delete from, with the test of which files it may.

    `own` are the files of the task's model, which had the same names in any older commit.
    """
    cache_dir = Path(task.folders.cache_dir)
    if task.scope == "everything":  # only in this hub cache is it known what the models need
        hub_cache, every = repository_folder("any").parent, Receipts.of_all_repositories(cache_dir)
        return [(it, lambda _: True) for it in every if it.repository_folder.parent == hub_cache]
    if not (task.model and (on_hub := hub_name(task.model.source)) and own):
        return []
    gguf_names = {path.name for path in own if _is_gguf(path.name)}

    def is_in_scope(receipt: Receipt) -> bool:
        is_alike = receipt.link.name in gguf_names if gguf_names else not _is_gguf(receipt.name)
        return is_alike and (task.scope == "model" or receipt.link not in own)

    return [(Receipts(cache_dir, repository_folder(on_hub.repository)), is_in_scope)]


def _is_gguf(name: str) -> bool:
    """Return whether a repository's file is a GGUF, and so no part of its checkpoint."""
    return name.lower().endswith(".gguf")
