"""These are the default model and paths. systemd's directory variables come before XDG's."""

import os
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_SOCKET_NAME = "laneway.sock"
SYSTEM_SOCKET = Path("/run/laneway") / _SOCKET_NAME


def _directory_from_environment(systemd_variable: str, xdg_variable: str) -> Path | None:
    """Return the first folder in systemd's variable, or else Laneway's XDG folder, or None."""
    if given := os.environ.get(systemd_variable):
        return Path(given.split(":")[0])
    return _xdg_directory(xdg_variable)


def _xdg_directory(variable: str) -> Path | None:
    """Return Laneway's folder under an XDG variable, or None if that is unset or relative."""
    base = Path(os.environ.get(variable, ""))
    return base / "laneway" if base.is_absolute() else None


def cache_dir() -> Path:
    """Return the default folder for packed weights."""
    return (
        _directory_from_environment("CACHE_DIRECTORY", "XDG_CACHE_HOME")
        or Path.home() / ".cache/laneway"
    )


def hub_cache(home: str = "~") -> Path:
    """Return where the Hugging Face hub's client keeps downloads, for a user with this home."""
    usual = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    own = os.environ.get("HF_HOME") or f"{usual}/huggingface"
    return Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{own}/hub")).absolute()  # noqa: PTH111


def state_dir() -> Path:
    """Return the default folder for what users store, such as conversations."""
    return _directory_from_environment("STATE_DIRECTORY", "XDG_STATE_HOME") or _home_state_dir()


def _home_state_dir() -> Path:
    """Return `~/.local/state/laneway`, for use where no environment variable names a folder."""
    return Path.home() / ".local/state/laneway"


def socket_to_serve() -> Path:
    """Return the path of the Unix socket at which a daemon listens by default."""
    return (
        _directory_from_environment("RUNTIME_DIRECTORY", "XDG_RUNTIME_DIR") or _home_state_dir()
    ) / _SOCKET_NAME


def sockets_to_try() -> list[Path]:
    """Return the socket paths that a client tries, in order.

    That is `LANEWAY_SOCKET` alone if it is set, or else this user's socket and then the system's.
    RUNTIME_DIRECTORY is ignored, since a client that is a service has its own, not Laneway's.
    """
    if given := os.environ.get("LANEWAY_SOCKET"):
        return [Path(given)]
    return [(_xdg_directory("XDG_RUNTIME_DIR") or _home_state_dir()) / _SOCKET_NAME, SYSTEM_SOCKET]
