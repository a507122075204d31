"""The install lets a service use the Hugging Face downloads of the user who installs it."""

import os
from pathlib import Path

from laneway_abi.defaults import hub_cache
from laneway_abi.sources import local_path

_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH")


def own_variables() -> dict[str, Path]:
    """Return the paths that this shell's variables give the hub's client, which a service lacks."""
    given = {name: os.environ.get(name) for name in _VARIABLES}
    return {name: local_path(value).absolute() for name, value in given.items() if value}


def own_cache() -> Path:
    """Return the hub's cache of the installing user, who may be behind `sudo`."""
    return hub_cache(f"~{os.environ.get('SUDO_USER', '')}")
