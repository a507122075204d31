"""The default model, and default paths from systemd's directory variables or else the XDG ones."""

import os
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_SOCKET_NAME = "laneway.sock"
SYSTEM_SOCKET = Path("/run/laneway") / _SOCKET_NAME


def _directory(systemd_variable: str, xdg_variable: str) -> Path | None:
    if given := os.environ.get(systemd_variable):
        return Path(given.split(":")[0])
    return _xdg_directory(xdg_variable)


def _xdg_directory(variable: str) -> Path | None:
    base = Path(os.environ.get(variable, ""))
    return base / "laneway" if base.is_absolute() else None


def cache_dir() -> Path:
    return _directory("CACHE_DIRECTORY", "XDG_CACHE_HOME") or Path.home() / ".cache/laneway"


def state_dir() -> Path:
    return _directory("STATE_DIRECTORY", "XDG_STATE_HOME") or _home_state_dir()


def _home_state_dir() -> Path:
    return Path.home() / ".local/state/laneway"


def socket_to_serve() -> Path:
    return (_directory("RUNTIME_DIRECTORY", "XDG_RUNTIME_DIR") or _home_state_dir()) / _SOCKET_NAME


def sockets_to_try() -> list[Path]:
    """This user's daemon, then the machine's. A client's own RUNTIME_DIRECTORY is not Laneway's."""
    if given := os.environ.get("LANEWAY_SOCKET"):
        return [Path(given)]
    return [(_xdg_directory("XDG_RUNTIME_DIR") or _home_state_dir()) / _SOCKET_NAME, SYSTEM_SOCKET]
