"""The install chooses the folder in which a user's service stores conversations and controllers.

It is the one that `laneway serve` uses by hand. systemd's own `StateDirectory=` cannot name that:
before version 254 it means the configuration's folder, and from 254 on it may become a link to it.
Release 0.1.0 used that setting, so a user's data may lie there. Nothing here moves or deletes any.
"""

import os
from pathlib import Path

_STORED_NAMES = ("conversations.sqlite3", "controllers")


def must_stay_in_config_folder(config_folder: Path, state_folder: Path) -> bool:
    """Return whether a user's service must keep storing its data in the configuration's folder.

    It must if conversations or controllers are there already, and the state folder exists as a
    separate folder, so that it cannot be made a link to them.
    """
    return (
        _holds_data(config_folder)
        and os.path.lexists(state_folder)
        and state_folder.resolve() != config_folder.resolve()
    )


def create_state_folder(config_folder: Path, state_folder: Path) -> None:
    """Create the folder for a user service's conversations and controllers, if it is missing.

    If the configuration's folder already holds such data, this makes a link to that instead. The
    systemd sandbox would not let the daemon create the folder.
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
    """Return whether this folder has a daemon's conversation database or stored controllers."""
    return any((folder / name).exists() for name in _STORED_NAMES)
