"""An optional part of Laneway that is not installed is reported with the command that adds it."""

import shlex
import sys


def missing_extra(needer: str, extra: str) -> str:
    """Return a message that the feature `needer` needs a pip extra, and how to install it.

    The pip command names this interpreter and the extra's own packages, so it works anywhere.
    Asking for `laneway[extra]` would send another environment's pip to an index for that name.
    """
    from importlib.metadata import requires  # slow to import

    parts = (line.partition(";") for line in requires("laneway") or ())
    packages = [package.strip() for package, _, marker in parts if f'"{extra}"' in marker]
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return f"{needer} needs the extra `{extra}`; add it with: {command}"
