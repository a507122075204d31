"""Finds a model's folder, and downloads it from the Hugging Face hub if it is not here yet."""

from pathlib import Path

from laneway_engine.checkpoint.folder import read_json, shard_names
from laneway_engine.contract import LoadError
from laneway_engine.models import graph_for

_SMALL_FILES = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.suffix.lower() == ".gguf":
        raise LoadError("GGUF files are not supported; name a safetensors checkpoint or its hub id")
    if path.exists():
        raise LoadError(f"{path} is a file; name the checkpoint's folder")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise LoadError(f"there is no folder {path}")
    try:
        return _downloaded(model) or _download(model)
    except LoadError:
        raise
    except Exception as error:  # the hub's client raises from several families
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise LoadError(
            f"{model} is not a folder, and the Hugging Face hub did not serve it: {cause}"
        ) from None


def _downloaded(model: str) -> Path | None:
    """By the hub cache's documented layout, since the hub's client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    if not (repository / "refs/main").exists():
        return None
    folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    needed = ["config.json", "tokenizer.json", *shard_names(folder)]
    return folder if all((folder / name).exists() for name in needed) else None


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(model, allow_patterns=_SMALL_FILES))
    graph_for(read_json(folder / "config.json"))  # refuse now, not after gigabytes
    return Path(snapshot_download(model, allow_patterns=[*_SMALL_FILES, *shard_names(folder)]))
