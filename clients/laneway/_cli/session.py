"""`laneway run` uses the running daemon if it can, or else a private one that ends with it."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import laneway
from laneway._cli.ready import connect_when_ready
from laneway._dial import NoDaemon
from laneway_abi.model_spec import local_path
from laneway_abi.processes.children import child_environment, module_command


@contextmanager
def connect_or_start_daemon(
    socket: Path | None, model: str | None, *, controllers: bool
) -> Iterator[tuple[laneway.Client, str]]:
    """Yield a client of a daemon that serves `model`, and that daemon's name for the model.

    With no model given, it is the daemon's first. If no running daemon serves it, a private one is
    started, which allows controllers if `controllers` is set.
    """
    with ExitStack() as stack:
        client = None
        with suppress(NoDaemon):
            client = stack.enter_context(laneway.connect(socket))
        if client:
            served = [each.name for each in client.status().models]
            if names := [name for name in served if not model or _is_same_model(name, model)]:
                yield client, names[0]
                return
            print(
                f"The running daemon serves {', '.join(served)}; starting a private one.",
                file=sys.stderr,
            )
        elif socket:
            print(f"No daemon is listening at {socket}; starting a private one.", file=sys.stderr)
        client = stack.enter_context(_start_private_daemon(model, controllers))
        yield client, client.status().model


def _is_same_model(a: str, b: str) -> bool:
    """Return whether two models' names are equal, or are paths to the same file or folder."""
    return local_path(a).resolve() == local_path(b).resolve()


@contextmanager
def _start_private_daemon(model: str | None, controllers: bool) -> Iterator[laneway.Client]:
    """Start a daemon for this command alone, yield a client of it, and stop it afterwards.

    The daemon's progress and errors go straight to standard error.
    """
    with tempfile.TemporaryDirectory(prefix="laneway-") as folder:
        socket = Path(folder, "socket")
        flags = [
            f"--socket={socket}",
            *(["--lanes=16", "--allow-controllers"] if controllers else ["--lanes=1"]),
            "--log-level=warning",
            "--drain-timeout=0",
            "--http=",
            "--trace=",
        ]
        daemon = subprocess.Popen(
            module_command("laneway_daemon", *flags, *([f"--model={model}"] if model else [])),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,
        )
        try:
            if not (client := connect_when_ready(daemon, socket)):
                raise SystemExit(1)  # it has said why
            with client:
                shutil.rmtree(folder)  # the connection is all that is needed, and we may be killed
                yield client
        finally:
            daemon.terminate()
            daemon.wait()
