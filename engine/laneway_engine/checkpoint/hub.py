"""Models are found in the Hugging Face hub's cache, or else downloaded into it.

The hub's client is slow to import, so a model that has a record is found without it, by the
cache's documented layout.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from laneway_abi.model_spec import local_path
from laneway_abi.processes.packer import TEXT_FILES
from laneway_engine.checkpoint.folder import INDEX, shard_names
from laneway_engine.checkpoint.revisions import Revision, RevisionRecord
from laneway_engine.checkpoint.sentence_transformers import (
    MODULES,
    SETTINGS_FILES,
    lacks_modules,
    module_files,
)
from laneway_engine.contract import LoadError

_SMALL_FILES = [*TEXT_FILES, *SETTINGS_FILES, INDEX]
_DOWNLOADS_AT_ONCE = 8
_ANSWER_TIMEOUT_S = 10  # for the hub's first answer, if there is a download to fall back on


class HubModel(Protocol):
    """This interface lets `obtain` list and download one model's files on Hugging Face.

    `_Checkpoint` implements it for safetensors, and `_HubGguf` for a GGUF.
    """

    name: str  # as the operator gave it
    repository: str

    def files_in(self, snapshot: Path, *, guess: bool) -> list[str]:
        """Return the names of the files that the model needs in a cached commit's folder.

        Some may not be downloaded yet. With `guess`, the best match among the downloaded files will
        do, even if the repository may have a better one.
        """

    def download(self, commit: str) -> list[str]:
        """Download the model at a commit, and return the names of the files that it needs."""


class _Checkpoint:
    """This `HubModel` lists and downloads a safetensors model's config, tokenizer and weights.

    `locate` makes one and passes it to `obtain`.
    """

    def __init__(self, repository: str, vet: Callable[[Path], object]) -> None:
        self.name = self.repository = repository
        self._vet = vet

    def files_in(self, snapshot: Path, *, guess: bool = False) -> list[str]:
        """Return config.json, tokenizer.json the safetensors files and any modules' files.

        transformers downloads an encoder without modules.json. Only the hub can tell that from an
        encoder that has none, so it is a `guess` that the file is not needed.
        """
        configs, dense_weights = module_files(snapshot)
        names = ["config.json", "tokenizer.json", *shard_names(snapshot), *configs, *dense_weights]
        return names if guess or not lacks_modules(snapshot) else [*names, MODULES]

    def download(self, commit: str) -> list[str]:
        """Download the checkpoint at a commit, and return the names of the required files.

        The config and tokenizer come first, so that `vet` can refuse the model before its weights
        are downloaded.
        """
        from huggingface_hub import HfApi

        # Some mirrors cannot list a commit's tree, but they all describe the newest commit.
        newest = HfApi().model_info(self.repository)
        if newest.sha != commit:
            raise LoadError(f"{self.repository} changed while it was being downloaded; try again")
        offered = {file.rfilename for file in newest.siblings or ()}
        download_files(self.repository, commit, offered.intersection(_SMALL_FILES))
        snapshot = snapshot_folder(self.repository, commit)
        download_files(self.repository, commit, offered & {*module_files(snapshot).configs})
        self._vet(snapshot)
        download_files(self.repository, commit, offered.intersection(self.files_in(snapshot)))
        return self.files_in(snapshot, guess=True)


def locate(
    model: str,
    vet: Callable[[Path], object] = lambda folder: None,
    record: RevisionRecord | None = None,
    *,
    update: bool = False,
) -> Path:
    """Return the folder of a safetensors checkpoint, given a path or a Hugging Face id.

    It is downloaded if need be. `vet` then gets the folder once the config is there, and may raise
    before the weights are fetched. `record` and `update` are as for `obtain`.
    """
    path = local_path(model)
    if path.is_dir():
        return path.resolve()
    if not is_repository(model):
        raise LoadError(f"there is no folder {path}")
    return snapshot_folder(model, obtain(_Checkpoint(model, vet), record, update=update).commit)


def obtain(model: HubModel, record: RevisionRecord | None, *, update: bool) -> Revision:
    """Return the commit and files of a Hugging Face model to serve, downloading if need be.

    That is the revision in `record`, or else any that is already here. The newest is fetched only
    if there is none, or for an `update` while the hub answers. It is left in `record.chosen`, for
    the caller to save once it has proved usable. A failed download raises LoadError.
    """
    if (here := find_here(model, record)) and not update:
        return here
    fallback = here or _find_downloaded(model, guess=True)
    if fallback and (cause := _why_unreachable(model.repository)):
        print(
            f"The Hugging Face hub did not answer ({cause}), so {model.name} is taken as it was "
            f"downloaded: {snapshot_folder(model.repository, fallback.commit) / fallback.files[0]}",
            file=sys.stderr,
        )
        return fallback
    with _hub_errors(
        f"{model.name} {'keeps its old revision' if here else 'is not on this machine'}"
    ):
        from huggingface_hub import HfApi

        commit = HfApi().resolve_revision(model.repository).resolved  # which moves refs/main
        newest = Revision(commit, model.download(commit))
    if record:
        record.chosen = newest
    return newest


def find_here(model: HubModel, record: RevisionRecord | None) -> Revision | None:
    """Return the revision in `record` if it is whole, or else any that is, and record that."""
    here = record.stored if record else None
    if not (here and _is_whole(model.repository, here)):
        here = _find_downloaded(model, guess=False)
        if record:
            record.chosen = here
            record.save()
    return here


def is_repository(name: str) -> bool:
    """Return whether a name could be a Hugging Face id, such as owner/name, by its form."""
    return not name.startswith((".", "/", "~")) and name.count("/") <= 1


def snapshot_folder(repository: str, commit: str) -> Path:
    """Return the folder in the hub's cache that holds the downloaded files of a commit."""
    return _cache_folder(repository) / "snapshots" / commit


def download_files(repository: str, commit: str, names: Iterable[str]) -> None:
    """Download the named files of a commit into its `snapshot_folder`, several at a time."""
    from huggingface_hub import hf_hub_download

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(partial(hf_hub_download, repository, revision=commit), names))


def _cache_folder(repository: str) -> Path:
    """Return a repository's folder in the hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))


def _is_whole(repository: str, revision: Revision) -> bool:
    """Return whether all the files of a revision are in the hub's cache."""
    folder = snapshot_folder(repository, revision.commit)
    return bool(revision.files) and all((folder / name).exists() for name in revision.files)


def _find_downloaded(model: HubModel, *, guess: bool) -> Revision | None:
    """Return a revision of a model that is whole in the hub's cache, if there is one."""
    for snapshot in _snapshots_of_main(model.repository):
        revision = Revision(snapshot.name, model.files_in(snapshot, guess=guess))
        if _is_whole(model.repository, revision):
            return revision
    return None


def _snapshots_of_main(repository: str) -> list[Path]:
    """Return the folders of a repository's cached commits: `refs/main`, then newest first.

    A commit that only another branch or a tag names is left out, since it may be another model.
    """
    folder = _cache_folder(repository)
    if not (main_ref := folder / "refs/main").exists():
        return []
    refs = {ref: ref.read_text().strip() for ref in folder.glob("refs/**/*") if ref.is_file()}
    main, named = refs[main_ref], set(refs.values())
    snapshots = [s for s in folder.glob("snapshots/*") if s.name == main or s.name not in named]
    return sorted(snapshots, key=lambda s: (s.name != main, -s.stat().st_mtime_ns))


def _why_unreachable(repository: str) -> str | None:
    """Ask Hugging Face about a repository, and return the error's text, or None on success."""
    from huggingface_hub import HfApi

    try:
        HfApi().repo_info(repository, timeout=_ANSWER_TIMEOUT_S)
    except Exception as error:  # the hub's client raises many unrelated kinds
        return _first_line(error)
    return None


@contextmanager
def _hub_errors(consequence: str) -> Iterator[None]:
    """Turn any failure of the hub's client into a LoadError that opens with `consequence`."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the hub's client raises many unrelated kinds
        raise LoadError(
            f"{consequence}, and the Hugging Face hub did not serve it: {_first_line(error)}"
        ) from None


def _first_line(error: Exception) -> str:
    """Return the first line of an error's message, or else the name of its class."""
    return next((line for line in str(error).splitlines() if line), type(error).__name__)
