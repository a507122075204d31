"""Finds a GGUF's files, by path or as repo:quant on the Hugging Face hub."""

import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

from laneway_abi.extras import missing_extra
from laneway_abi.model_spec import local_path
from laneway_engine.checkpoint import hub
from laneway_engine.checkpoint.folder import refuse_lfs_pointer
from laneway_engine.contract import LoadError

_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_MAGIC = b"GGUF"


def locate_gguf(model: str, check_size: Callable[[int], None]) -> list[Path]:
    """All its parts, in order. `check_size` may refuse it before it is downloaded."""
    if not find_spec("llama_cpp"):
        raise LoadError(missing_extra("a GGUF", "gguf"))
    path, (repository, _, quant) = local_path(model), model.partition(":")
    if not path.exists() and quant and hub.is_repository(repository):
        path = _from_hub(repository, quant, check_size)
    parts = [Path(name).absolute() for name in _parts(str(path))]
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


def _parts(name: str) -> list[str]:
    if not (split := _PART.search(name)):
        return [name]
    stem, count, suffix = name[: split.start()], split[1], split[2]
    parts = [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
    return parts or [name]


def _choose(names: Iterable[str], quant: str) -> str | None:
    """By the end of its name, or the whole of it. The shortest wins, so Q4_K_M is not UD-Q4_K_M."""
    ending = re.compile(rf"(^|[-._/]){re.escape(quant)}(\.gguf)?$", re.IGNORECASE)
    matches = [name for name in _models(names) if ending.search(_PART.sub(r"\2", name))]
    return min(matches, key=lambda name: (len(name), name), default=None)


def _models(names: Iterable[str]) -> list[str]:
    """An mmproj file is a model's image encoder."""
    return [n for n in names if n.lower().endswith(".gguf") and "mmproj" not in n.lower()]


def _from_hub(repository: str, quant: str, check_size: Callable[[int], None]) -> Path:
    if folder := hub.snapshot(repository):
        here = _choose((str(path.relative_to(folder)) for path in folder.rglob("*")), quant)
        if here and all((folder / part).exists() for part in _parts(here)):
            return folder / here
    with hub.hub_errors(f"{repository}:{quant}"):
        from huggingface_hub import HfApi, RepoFile

        tree = HfApi().list_repo_tree(repository, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        if not (chosen := _choose(sizes, quant)):
            offered = ", ".join(_models(sizes)[:40]) or "none"
            raise LoadError(f"{repository} has no GGUF of the type {quant}; it has: {offered}")
        check_size(sum(sizes.get(part, 0) for part in _parts(chosen)))
        return hub.download(repository, _parts(chosen)) / chosen
