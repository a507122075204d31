"""A GGUF's files are found by their path, or as repo:quant on the Hugging Face hub."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from laneway_abi.extras import missing_extra
from laneway_abi.model_spec import local_path
from laneway_engine.checkpoint import hub
from laneway_engine.checkpoint.folder import refuse_lfs_pointer
from laneway_engine.checkpoint.revisions import RevisionRecord
from laneway_engine.contract import LoadError

_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_MAGIC = b"GGUF"
_DRAFT_HEADS = "mtp|eagle3|dflash|dspark"  # for speculation; they are no models by themselves
# Beside its models, a repository may hold image encoders, draft heads and calibration data.
_COMPANION = re.compile(rf"mmproj|(^|/)(({_DRAFT_HEADS})-|imatrix)[^/]*$", re.IGNORECASE)
_MENTIONS_DRAFT = re.compile(rf"(^|[-._/])({_DRAFT_HEADS})([-._/]|$)", re.IGNORECASE)
_OTHER_SPELLING = {"mxfp4": "mxfp4_moe", "mxfp4_moe": "mxfp4"}


def locate_gguf(
    model: str, check_size: Callable[[int], None], record: RevisionRecord, *, update: bool
) -> list[Path]:
    """Return the files of a GGUF in order, and download them first if need be.

    `check_size` may refuse the model before it is downloaded. `record` and `update` are as for
    `hub.obtain`.
    """
    if not find_spec("llama_cpp"):
        raise LoadError(missing_extra("a GGUF", "gguf"))
    path, (repository, _, quant) = local_path(model), model.partition(":")
    if not path.exists() and quant and hub.is_repository(repository):
        revision = hub.obtain(_HubGguf(repository, quant, check_size), record, update=update)
        path = hub.snapshot_folder(repository, revision.commit) / revision.files[0]
    parts = [Path(name).absolute() for name in _part_names(str(path))]
    for part in parts:
        if not part.is_file():
            raise LoadError(f"there is no file {part}")
        refuse_lfs_pointer(part)
        with part.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise LoadError(
                    f"{part} is not a GGUF file; of a safetensors checkpoint, name the folder"
                )
    check_size(sum(part.stat().st_size for part in parts))
    return parts


def _part_names(name: str) -> list[str]:
    """Return the names of all the files of a split GGUF, in order, given any one of them."""
    if not (split := _PART.search(name)):
        return [name]
    stem, count, suffix = name[: split.start()], split[1], split[2]
    parts = [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
    return parts or [name]


def _choose_file(names: Iterable[str], quant: str) -> str | None:
    """Return the model file whose name ends in `quant`, or is `quant`, if there is one.

    A plain quant beats Unsloth's `UD-` variant of it, and after that the shortest name wins.
    """
    models = _model_files(names)
    if not _MENTIONS_DRAFT.search(quant):  # if all names mention one, the models include a head
        models = [name for name in models if not _MENTIONS_DRAFT.search(name)] or models
    for spelling in (quant, _OTHER_SPELLING.get(quant.lower(), quant)):
        if matches := [name for name in models if _ends_in(name, spelling)]:
            return min(matches, key=lambda name: (_is_variant(name, spelling), len(name), name))
    return None


def _ends_in(name: str, quant: str) -> bool:
    """Return whether a file's name ends in a quant, before any part number and the suffix."""
    ending = rf"(^|[-._/]){re.escape(quant)}(\.gguf)?$"
    return bool(re.search(ending, _PART.sub(r"\2", name), re.IGNORECASE))


def _is_variant(name: str, quant: str) -> bool:
    """Return whether a file that ends in `quant` should give way to a plainer one."""
    drafts = _MENTIONS_DRAFT.search(name) and not _MENTIONS_DRAFT.search(quant)
    return bool(drafts) or _ends_in(name, f"UD-{quant}")


def _model_files(names: Iterable[str]) -> list[str]:
    """Return the names of the GGUF files, less those that only accompany a model."""
    return [n for n in names if n.lower().endswith(".gguf") and not _COMPANION.search(n)]


class _HubGguf:
    """A GGUF that is named as repo:quant is a hub model that needs the parts of one file."""

    def __init__(self, repository: str, quant: str, check_size: Callable[[int], None]) -> None:
        self.name, self.repository = f"{repository}:{quant}", repository
        self._quant, self._check_size = quant, check_size

    def files_in(self, snapshot: Path, *, guess: bool) -> list[str]:
        """Return the files of the chosen quant in a cached commit, or none if it has no match.

        The choice is among all the commit's files, if the hub's client has kept a list of them.
        Otherwise only the downloaded ones are known, and a variant among those is a guess.
        """
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self.repository, revision=snapshot.name)
            chosen = _choose_file((entry.path for entry in tree), self._quant)
            return _part_names(chosen) if chosen else []
        chosen = _choose_file(
            (str(p.relative_to(snapshot)) for p in snapshot.rglob("*")), self._quant
        )
        return (
            _part_names(chosen)
            if chosen and (guess or not _is_variant(chosen, self._quant))
            else []
        )

    def download(self, commit: str) -> list[str]:
        """Download the chosen quant's files at a commit, and return their names."""
        from huggingface_hub import HfApi, RepoFile

        tree = HfApi().list_repo_tree(self.repository, recursive=True, revision=commit)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        if not (chosen := _choose_file(sizes, self._quant)):
            offered = ", ".join(_model_files(sizes)[:40]) or "none"
            raise LoadError(
                f"{self.repository} has no GGUF of the type {self._quant}; it has: {offered}"
            )
        parts = _part_names(chosen)
        self._check_size(sum(sizes.get(part, 0) for part in parts))
        hub.download_files(self.repository, commit, parts)
        return parts
