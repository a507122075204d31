"""How one of Laneway's processes starts another, so that no child outlives its parent."""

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
    """-P keeps the working directory's files from shadowing ours."""
    return [sys.executable, "-P", "-m", module, *arguments]


def environment() -> dict[str, str]:
    """Laneway calls no BLAS, so NumPy's thread pool would only take memory and start-up time."""
    return {**os.environ, "OPENBLAS_NUM_THREADS": "1"}


def child_environment() -> dict[str, str]:
    return {**environment(), _PARENT_VARIABLE: str(os.getpid())}


def confined_environment() -> dict[str, str]:
    """Only what Python needs to start, since the rest may hold secrets."""
    kept = {*_KEPT_WHEN_CONFINED, _PARENT_VARIABLE}
    return {name: value for name, value in child_environment().items() if name in kept}


def die_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """Does nothing in a process that was not started with `child_environment`."""
    if parent := os.environ.pop(_PARENT_VARIABLE, None):
        die_with(int(parent), how)


def die_with(parent: int, how: signal.Signals = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(how))
    if os.getppid() != parent:  # it died before the request
        raise SystemExit(1)


@contextmanager
def importing() -> Iterator[None]:
    """What is imported lasts, so the garbage collector need not look at it, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
