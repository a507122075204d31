"""The install lets a service read the Ollama store that holds its models."""

import grp
import os
from contextlib import suppress
from pathlib import Path

from laneway_abi.sources import local_path

_SERVICE_GROUP = "ollama"  # which Ollama's installer makes, and gives its service's store to


def own_store() -> Path | None:
    """Return the installing user's Ollama store, which a service would not find, or None.

    That is `OLLAMA_MODELS`, or else the store in the home of the user, who may be behind `sudo`.
    """
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return local_path(chosen).resolve()
    store = local_path(f"~{os.environ.get('SUDO_USER', '')}/.ollama/models")
    return store.resolve() if os.path.isdir(store) else None  # noqa: PTH112  (Path may raise)


def service_group() -> str | None:
    """Return the group that may read the store of Ollama's own service, or None if it is absent."""
    with suppress(KeyError):
        return grp.getgrnam(_SERVICE_GROUP).gr_name
    return None
