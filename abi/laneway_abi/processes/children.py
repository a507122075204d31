"""Laneway's processes start one another in such a way that no child outlives its parent."""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_BAD_SETTINGS = 2
EXIT_CANNOT_START = 3  # the model does not load, or an address is taken

UNCONFINED = "--unconfined"  # a worker's argument, for one that must reach a GPU's driver

_KEPT_WHEN_CONFINED = {
    "HOME",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "LD_LIBRARY_PATH",
    "TZ",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHOME",
    "PYTHONNOUSERSITE",
    "PYTHONPATH",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
}
_PARENT_VARIABLE = "_LANEWAY_PARENT"
_PR_SET_PDEATHSIG = 1


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module in this Python.

    The flag -P keeps files in the working directory from shadowing Laneway's own.
    """
    return [sys.executable, "-P", "-m", module, *arguments]


def environment() -> dict[str, str]:
    """Return a copy of this process's environment, with `OPENBLAS_NUM_THREADS` set to 1.

    Laneway calls no BLAS, so NumPy's thread pool would only take memory and start-up time.
    """
    return {**os.environ, "OPENBLAS_NUM_THREADS": "1"}


def child_environment() -> dict[str, str]:
    """Return the environment for a child process, with this pid in it for `die_with_parent`."""
    return {**environment(), _PARENT_VARIABLE: str(os.getpid())}


def confined_environment() -> dict[str, str]:
    """Return `child_environment` cut down to what a child needs, since the rest may be secret."""
    kept = {*_KEPT_WHEN_CONFINED, _PARENT_VARIABLE}
    return {name: value for name, value in child_environment().items() if name in kept}


def die_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """Have this process get the signal `how` when its parent dies.

    It does nothing in a process that was not started with `child_environment`.
    """
    if parent := os.environ.pop(_PARENT_VARIABLE, None):
        die_with(int(parent), how)


def die_with(parent: int, how: signal.Signals = signal.SIGKILL) -> None:
    """Have this process get the signal `how` when its parent, whose pid is `parent`, dies.

    It raises `SystemExit` if the parent has died already.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(how))
    if os.getppid() != parent:  # it died before the request
        raise SystemExit(1)


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector for a `with` block of imports, and then call `gc.freeze`.

    What is imported lasts, so the collector need never look at it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def describe_exit(status: int) -> str:
    """Return how a process with this exit status ended, such as "exited with status 1"."""
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
