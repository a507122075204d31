"""A checkpoint's folder holds its config, and its tensors in one or more shards."""

import json
from pathlib import Path
from typing import Any

from laneway_engine.contract import LoadError

INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


def read_json_value(path: Path) -> object:
    """Return the value in a JSON file, or raise a LoadError that names the file."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or raise a LoadError that names the file."""
    if not isinstance(value := read_json_value(path), dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return value


def read_index(folder: Path) -> dict[str, str] | None:
    """Return which safetensors file holds each tensor, from model.safetensors.index.json.

    Return None if the folder has no such index, and raise LoadError if it is malformed.
    """
    if not (folder / INDEX).exists():
        return None
    index = read_json(folder / INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise LoadError(f"{folder / INDEX} has no weight_map from tensors to files")
    return index


def shard_names(folder: Path) -> list[str]:
    """Return the safetensors files that a checkpoint's index lists, or else model.safetensors."""
    index = read_index(folder)
    return sorted(set(index.values())) if index else ["model.safetensors"]


def refuse_lfs_pointer(path: Path) -> None:
    """Raise LoadError if a file is only a Git LFS pointer to the real one."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise LoadError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
