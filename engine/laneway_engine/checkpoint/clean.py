"""Disk space is freed by deleting what Laneway wrote or downloaded, and no model needs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import Clean, Folders
from laneway_abi.protocol.records import FreedFile
from laneway_abi.sources import absolute_source, hub_name
from laneway_engine.checkpoint.describe import find_files, inspect
from laneway_engine.checkpoint.hub.cache_layout import repository_folder
from laneway_engine.checkpoint.hub.receipts import Receipt, Receipts
from laneway_engine.checkpoint.locks import is_in_use
from laneway_engine.checkpoint.packed_files import PackedFile, delete_packed, list_packed
from laneway_engine.contract import LoadError

_UNREADABLE = (LoadError, OSError, UnicodeError)


def clean(task: Clean) -> list[FreedFile]:
    """Delete what is within a task's scope, and return what was deleted or would be."""
    cache_dir = Path(task.folders.cache_dir)
    keep = {path for model in task.keep for path in _files_of(model, task.folders)}
    served = [
        each.origin for each in list_packed(cache_dir) if each.origin and is_in_use(each.path)
    ]
    for origin in served:  # by any daemon, which needs the source to load the model again
        keep |= origin.files | _files_of(ModelSpec("", origin.source), task.folders)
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
    return freed + delete_packed(cache_dir, is_unwanted, dry_run=task.dry_run)


def _files_of(model: ModelSpec, folders: Folders) -> set[Path]:
    """Return the files of a model's source and its packed weights, as far as they can be found."""
    paths: set[Path] = set()
    with suppress(*_UNREADABLE):
        files = find_files(model, folders)
        paths |= {part.parent.resolve() / part.name for part in files.gguf}
        if files.folder:
            paths |= {path for path in files.folder.rglob("*") if not _is_gguf(path.name)}
        paths |= set(filter(None, [inspect(model, folders).packed]))
    return paths


def _downloads_in_scope(
    task: Clean, own: set[Path]
) -> list[tuple[Receipts, Callable[[Receipt], bool]]]:
    """Return each repository that a task may delete from, with the test of which files it may.

    `own` are the files of the task's model, which had the same names in any older commit.
    """
    cache_dir = Path(task.folders.cache_dir)
    if not task.model:
        return [(each, lambda _: True) for each in Receipts.of_all_repositories(cache_dir)]
    if not (on_hub := hub_name(task.model.source)) or not own:
        return []
    gguf_names = {path.name for path in own if _is_gguf(path.name)}

    def is_in_scope(receipt: Receipt) -> bool:
        is_alike = receipt.link.name in gguf_names if gguf_names else not _is_gguf(receipt.name)
        return is_alike and (task.scope == "model" or receipt.link not in own)

    return [(Receipts(cache_dir, repository_folder(on_hub.repository)), is_in_scope)]


def _is_gguf(name: str) -> bool:
    """Return whether a repository's file is a GGUF, and so no part of its checkpoint."""
    return name.lower().endswith(".gguf")
