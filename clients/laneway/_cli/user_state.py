"""The install chooses the folder in which a user's service stores conversations and controllers.

It is the one that `laneway serve` uses by hand. systemd's own `StateDirectory=` cannot name that:
before version 254 it means the configuration's folder, and from 254 on it may become a link to it.
Release 0.1.0 used that setting, so a user's data may lie there. Nothing here moves or deletes any.
"""

import os
from pathlib import Path

_STORED_NAMES = ("conversations.sqlite3", "controllers")


def must_stay_in_config_folder(config_folder: Path, state_folder: Path) -> bool:
    """Return whether the configuration's folder holds data that the state folder cannot lead to."""
    return (
        _holds_data(config_folder)
        and os.path.lexists(state_folder)
        and state_folder.resolve() != config_folder.resolve()
    )


def create_state_folder(config_folder: Path, state_folder: Path) -> None:
    """Create a missing state folder, as a link to the configuration's folder if that holds data.

    The full sandbox would not let the daemon create it.
    """
    if os.path.lexists(state_folder):
        return
    state_folder.parent.mkdir(parents=True, exist_ok=True)
    if _holds_data(config_folder):
        state_folder.symlink_to(
            os.path.relpath(config_folder.resolve(), state_folder.parent.resolve())
        )
    else:
        state_folder.mkdir(0o700)


def _holds_data(folder: Path) -> bool:
    """Return whether a daemon has stored anything in this folder."""
    return any((folder / name).exists() for name in _STORED_NAMES)
