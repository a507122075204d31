"""A GGUF's files are found by their path, or as repo:quant on the Hugging Face hub."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from laneway_abi.sources import HubName
from laneway_engine.checkpoint.folder import refuse_lfs_pointer
from laneway_engine.checkpoint.layout import MOST_ON_DISK
from laneway_engine.checkpoint.memory_limit import MemoryLimit
from laneway_engine.contract import LoadError

if TYPE_CHECKING:
    from laneway_engine.checkpoint.hub.download import Downloader

USUAL_QUANT = "latest"  # it stands for the first of `_USUAL_QUANTS` that a repository has
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
_MOST_NAMED = 40
_HEADER_START_BYTES = 2**20  # a model's sizes come before its vocabulary
_LOOKUP_SHARE = 1 / 8  # of a dense model, the embeddings that may stay on disk
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_MAGIC = b"GGUF"
_DRAFT_HEADS = "mtp|eagle3|dflash|dspark"  # for speculation; they are no models by themselves
# Beside its models, a repository may hold image encoders, draft heads and calibration data.
_COMPANION = re.compile(rf"mmproj|(^|/)(({_DRAFT_HEADS})-|imatrix)[^/]*$", re.IGNORECASE)
_MENTIONS_DRAFT = re.compile(rf"(^|[-._/])({_DRAFT_HEADS})([-._/]|$)", re.IGNORECASE)
_OTHER_SPELLING = {"mxfp4": "mxfp4_moe", "mxfp4_moe": "mxfp4"}


def checked_parts(path: Path) -> list[Path]:
    """Return the files of the GGUF at a path, or raise LoadError if one is missing or no GGUF."""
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

    A plain quant beats Unsloth's `UD-` variant of it, and after that the shortest name wins. If a
    repository has only one model, that is its USUAL_QUANT.
    """
    models = _model_files(names)
    if quant == USUAL_QUANT:
        chosen = (_choose_file(models, usual) for usual in _USUAL_QUANTS)
        wholes = {_part_names(name)[0] for name in models}
        return next(filter(None, chosen), wholes.pop() if len(wholes) == 1 else None)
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


class HubGguf:
    """This `HubModel` picks and downloads the files of a GGUF that is named as repo:quant."""

    def __init__(self, name: HubName, limit: MemoryLimit, *, is_packed: bool) -> None:
        self._repository, self._quant = name
        self._limit, self._is_packed = limit, is_packed

    def files_in(self, snapshot: Path, *, guess: bool) -> list[str]:
        """Return the names of the quant's files in a cached commit, or [] if none matches.

        The choice is among all the commit's files, if huggingface_hub has kept a list of them.
        Otherwise it is among the downloaded ones, and a variant such as `UD-` is accepted only with
        `guess`.
        """
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(
                self._repository, revision=snapshot.name, cache_dir=snapshot.parents[2]
            )
            chosen = _choose_file((entry.path for entry in tree), self._quant)
            return _part_names(chosen) if chosen else []
        chosen = _choose_file(
            (str(p.relative_to(snapshot)) for p in snapshot.rglob("*")), self._quant
        )
        exact = _USUAL_QUANTS[0] if self._quant == USUAL_QUANT else self._quant
        is_sure = chosen and not _is_variant(chosen, exact)
        if chosen and self._quant == USUAL_QUANT:
            is_sure = is_sure and _ends_in(chosen, exact)
        return _part_names(chosen) if chosen and (guess or is_sure) else []

    def download(self, downloader: "Downloader") -> list[str]:
        """Download the quant's files, and return their names.

        Raise LoadError if the repository has no such quant, or if it cannot fit in memory.
        """
        models = sorted(
            {_part_names(name)[0] for name in _model_files(downloader.offered)}, key=str.lower
        )
        models = models[:_MOST_NAMED]
        if not (chosen := _choose_file(downloader.offered, self._quant)):
            wanted = " or ".join(_USUAL_QUANTS) if self._quant == USUAL_QUANT else self._quant
            raise LoadError(
                f"{self._repository} has no GGUF of the type {wanted}; it has: "
                f"{', '.join(models) or 'none'}"
            )

        def size_of(name: str) -> int:
            return sum(downloader.sizes(downloader.offered.intersection(_part_names(name))))

        if not self._limit.allows(size := size_of(chosen)):
            self._limit.check(
                size,
                _share_on_disk(downloader.read_start(_part_names(chosen)[0], _HEADER_START_BYTES)),
                lambda: {f"{self._repository}:{name}": size_of(name) for name in models},
            )
        downloader.download(_part_names(chosen), packed_bytes=size * self._is_packed)
        return _part_names(chosen)


def _share_on_disk(start: bytes) -> float:
    """Return the most of a GGUF that could stay on disk, judging by the start of its header."""
    is_dense = b".block_count" in start and not re.search(rb"\.expert_count|_per_layer", start)
    return _LOOKUP_SHARE if is_dense else MOST_ON_DISK
