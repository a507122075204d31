"""Daemons that share a cache folder leave claims in it, so that none deletes another's models."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from laneway_abi.model_spec import ModelSpec

FOLDER = "claims"


class Claim(Struct, frozen=True):
    """This names models that are needed for as long as `anchor` exists.

    That is a library's file, a config file, or a daemon's folder in /proc.
    """

    anchor: str
    models: list[ModelSpec]  # with absolute sources
    version: Literal[1] = 1


def store_claim(cache_dir: Path, claim: Claim) -> None:
    """Replace the claim of an anchor, if the cache can be written."""
    name = hashlib.sha256(os.fsencode(claim.anchor)).hexdigest()[:24]
    path = cache_dir / FOLDER / f"{name}.json"
    with suppress(OSError):
        if not claim.models:
            path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_suffix(f".{os.getpid()}")
        scratch.write_text(json.dumps(msgspec.to_builtins(claim)))
        scratch.replace(path)


def claimed_models(cache_dir: Path) -> list[ModelSpec]:
    """Return the models of every claim, and delete the claims whose anchor is gone."""
    models = []
    for path in (cache_dir / FOLDER).glob("*.json"):
        with suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
            claim = msgspec.convert(json.loads(path.read_bytes()), Claim)
            if _is_gone(claim.anchor):
                path.unlink()
            else:
                models += claim.models
    return models


def _is_gone(path: str) -> bool:
    """Return whether a path is known not to exist. One that may not be looked at may be there."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
