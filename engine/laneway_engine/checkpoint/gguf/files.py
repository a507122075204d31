"""A GGUF's files are found by their path, or as repo:quant on the Hugging Face hub."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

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
    model: str,
    check_size: Callable[[int], None],
    record: RevisionRecord,
    *,
    update: bool,
    download: bool = True,
) -> list[Path]:
    """Return the files of the GGUF at a path or a hub's repo:quant, downloading if need be.

    `check_size` gets their total bytes, before any download too, and may raise. `record` and
    `update` are as for `hub.obtain`. Raise LoadError if a file is missing or is no GGUF, or if it
    would have to be fetched and `download` is false.
    """
    path, (repository, _, quant) = local_path(model), model.partition(":")
    if not path.exists() and quant and hub.is_repository(repository):
        on_hub = _HubGguf(repository, quant, check_size)
        if not (download or hub.find_here(on_hub, record)):
            raise LoadError(f"{model} has not been downloaded")
        revision = hub.obtain(on_hub, record, update=update)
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
    """Return the GGUF among `names` whose name ends in `quant`, such as Q4_K_M, or None.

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
    """Return whether a file's name ends in `quant`, ignoring case, -00001-of-00002 and .gguf."""
    ending = rf"(^|[-._/]){re.escape(quant)}(\.gguf)?$"
    return bool(re.search(ending, _PART.sub(r"\2", name), re.IGNORECASE))


def _is_variant(name: str, quant: str) -> bool:
    """Return whether a file is the `UD-` form of `quant`, or names an unasked-for draft head.

    A draft head is an add-on for speculation, such as MTP. `_choose_file` prefers other files.
    """
    drafts = _MENTIONS_DRAFT.search(name) and not _MENTIONS_DRAFT.search(quant)
    return bool(drafts) or _ends_in(name, f"UD-{quant}")


def _model_files(names: Iterable[str]) -> list[str]:
    """Return the .gguf names, less image encoders, draft heads and calibration data."""
    return [n for n in names if n.lower().endswith(".gguf") and not _COMPANION.search(n)]


class _HubGguf:
    """This `HubModel` picks and downloads the files of a GGUF that is named as repo:quant.

    `locate_gguf` makes one and passes it to `hub.obtain`.
    """

    def __init__(self, repository: str, quant: str, check_size: Callable[[int], None]) -> None:
        self.name, self.repository = f"{repository}:{quant}", repository
        self._quant, self._check_size = quant, check_size

    def files_in(self, snapshot: Path, *, guess: bool) -> list[str]:
        """Return the names of the quant's files in a cached commit, or [] if none matches.

        The choice is among all the commit's files, if huggingface_hub has kept a list of them.
        Otherwise it is among the downloaded ones, and a variant such as `UD-` is accepted only with
        `guess`.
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
        """Download the quant's files at a commit into the hub's cache, and return their names.

        Raise LoadError if the repository has no such quant. `check_size` may refuse the files
        first.
        """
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
