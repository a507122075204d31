"""Finds a model's folder, and downloads it from the Hugging Face hub if it is not here yet."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from laneway_abi.model_spec import local_path
from laneway_abi.processes.packer import TEXT_FILES
from laneway_engine.checkpoint.folder import INDEX, shard_names
from laneway_engine.contract import LoadError

_SMALL_FILES = [*TEXT_FILES, INDEX]


def locate(model: str, vet: Callable[[Path], object] = lambda folder: None) -> Path:
    """`vet` sees the small files, and may refuse the model before its gigabytes are downloaded."""
    path = local_path(model)
    if path.is_dir():
        return path.resolve()
    if not is_repository(model):
        raise LoadError(f"there is no folder {path}")
    if (folder := snapshot(model)) and all(
        (folder / name).exists() for name in ["config.json", "tokenizer.json", *shard_names(folder)]
    ):
        return folder
    with hub_errors(model):
        vet(folder := download(model, _SMALL_FILES))
        return download(model, [*_SMALL_FILES, *shard_names(folder)])


def is_repository(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and name.count("/") <= 1


def snapshot(repository: str) -> Path | None:
    """What is already here, by the cache's documented layout. The client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    if not (root / "refs/main").exists():
        return None
    return root / "snapshots" / (root / "refs/main").read_text().strip()


def download(repository: str, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=list(map(glob.escape, names))))


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the hub's client raises from several families
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise LoadError(
            f"{model} is not on this machine, and the Hugging Face hub did not serve it: {cause}"
        ) from None
