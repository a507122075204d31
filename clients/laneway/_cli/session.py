"""A command uses the running daemon if it can, or else a private one that ends with it."""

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
from laneway_abi import defaults
from laneway_abi.model_spec import EngineSetting, local_path, ollama_name
from laneway_abi.processes.children import child_environment, module_command
from laneway_abi.protocol.records import ModelKind


@contextmanager
def connect_or_start_daemon(
    socket: Path | None,
    model: str | None,
    engine: EngineSetting | None,
    *,
    controllers: bool = False,
    kind: ModelKind = "chat",
) -> Iterator[tuple[laneway.Client, str]]:
    """Yield a client of a daemon that serves `model`, and that daemon's name for the model.

    With no model given, it is the daemon's first of this `kind`. If no running daemon serves it on
    `engine`, a private one is started, which allows controllers if `controllers` is set.
    """
    with ExitStack() as stack:
        client = None
        with suppress(NoDaemon):
            client = stack.enter_context(laneway.connect(socket))
        if client:
            served = client.status().models
            model = model or _first_of_kind(client, served, kind)
            found = next((m for m in served if model and _is_same_model(m.name, model)), None)
            if found and _has_engine(client, found, engine):
                yield client, found.name
                return
            names = ", ".join(each.name for each in served)
            offer = f"{model} on another engine" if found else names
            print(f"The running daemon serves {offer}; starting a private one.", file=sys.stderr)
        elif socket:
            print(f"No daemon is listening at {socket}; starting a private one.", file=sys.stderr)
        usual = None if kind == "chat" else defaults.DEFAULT_EMBEDDING_MODEL
        lanes = 1 if kind == "chat" and not controllers else 16
        client = stack.enter_context(
            _start_private_daemon(model or usual, engine, lanes, controllers)
        )
        yield client, client.status().model


def _first_of_kind(
    client: laneway.Client, served: list[laneway.ModelStatus], kind: ModelKind
) -> str | None:
    """Return the name of the first of a daemon's models that is of this kind, if there is one."""
    try:
        models = client.models()
    except laneway.InvalidRequest:  # an older daemon, whose models all chat
        return served[0].name if kind == "chat" else None
    possible = (kind, None) if kind == "chat" else (kind,)
    return next((model.name for model in models if model.kind in possible), None)


def _is_same_model(a: str, b: str) -> bool:
    """Return whether two models' names are equal, or are paths to the same file or folder."""
    if ollama_name(a) and ollama_name(b):
        return a.removesuffix(":latest") == b.removesuffix(":latest")
    return local_path(a).resolve() == local_path(b).resolve()


def _has_engine(
    client: laneway.Client, model: laneway.ModelStatus, engine: EngineSetting | None
) -> bool:
    """Return whether a daemon runs a model on the engine that is asked for, if one is.

    A model whose engine is still to be chosen is loaded, to find out.
    """
    if engine in (None, "auto"):
        return True
    if not model.engine_reason:
        with suppress(laneway.Unavailable):
            client.tokenize("", model=model.name)
        model = next(each for each in client.status().models if each.name == model.name)
    return model.engine == engine


@contextmanager
def _start_private_daemon(
    model: str | None, engine: EngineSetting | None, lanes: int, controllers: bool
) -> Iterator[laneway.Client]:
    """Start a daemon for this command alone, yield a client of it, and stop it afterwards.

    The daemon's progress and errors go straight to standard error.
    """
    with tempfile.TemporaryDirectory(prefix="laneway-") as folder:
        socket = Path(folder, "socket")
        flags = [
            f"--socket={socket}",
            f"--lanes={lanes}",
            *["--allow-controllers"] * controllers,
            "--log-level=warning",
            "--drain-timeout=0",
            "--http=",
            "--trace=",
            *([f"--model={model}"] if model else []),
            *([f"--engine={engine}"] if engine else []),
        ]
        daemon = subprocess.Popen(
            module_command("laneway_daemon", *flags),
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
