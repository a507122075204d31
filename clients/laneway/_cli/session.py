"""A command uses the running daemon if it can, or else a private one that ends with it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import laneway
from laneway._cli.ready import connect_when_ready
from laneway._dial import NoDaemon
from laneway._manage import call, may_manage
from laneway_abi import defaults
from laneway_abi.processes.children import child_environment, module_command
from laneway_abi.protocol.records import EngineSetting, ModelDetails, ModelKind
from laneway_abi.protocol.requests import ShowModel
from laneway_abi.sources import absolute_source, local_path


def exit_cleanly_on_signals() -> None:
    """Make SIGTERM and SIGHUP end the command as an exit does, which stops a private daemon."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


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

    With no model given, it is the daemon's default or first of this `kind`. If no running daemon
    serves it on `engine`, a private one is started, which allows controllers if `controllers` is
    set.
    """
    flags = [f"--lanes={1 if kind == 'chat' and not controllers else 16}"]
    flags += ["--allow-controllers"] * controllers + [f"--engine={engine}"] * bool(engine)
    with ExitStack() as stack:
        client = None
        with suppress(NoDaemon):
            client = stack.enter_context(laneway.connect(socket))
        if client:
            found = _find(client, model, kind)
            if found and _has_engine(client, found, engine):
                yield client, found.name
                return
            names = ", ".join(each.name for each in client.status().models) or "no model"
            offer = f"{found.name} on another engine" if found else names
            print(f"The running daemon serves {offer}; starting a private one.", file=sys.stderr)
            model = found.name if found else model
        elif socket:
            print(f"No daemon is listening at {socket}; starting a private one.", file=sys.stderr)
        if not model and kind == "chat":
            with _private_daemon(*flags) as client:
                if found := _find(client, None, kind):
                    yield client, found.name
                    return
        usual = defaults.DEFAULT_MODEL if kind == "chat" else defaults.DEFAULT_EMBEDDING_MODEL
        client = stack.enter_context(
            _private_daemon(*flags, "--library", f"--model={model or usual}")
        )
        yield client, client.status().model


@contextmanager
def connect_to_library(
    socket: Path | None, state_dir: Path | None, cache_dir: Path | None, *, pulls: bool = False
) -> Iterator[laneway.Client]:
    """Yield a client of the running daemon, or else of a private one that loads nothing.

    A running daemon does not count if it has other folders than those that are given.
    """
    exit_cleanly_on_signals()
    given = {"state_dir": state_dir, "cache_dir": cache_dir}
    folders = {name: path.expanduser().resolve() for name, path in given.items() if path}
    with ExitStack() as stack:
        client = None
        with suppress(NoDaemon):
            client = stack.enter_context(laneway.connect(socket, reconnect_s=0))
        is_chosen = socket or os.environ.get("LANEWAY_SOCKET")
        if client and (reason := _why_unsuited(client, folders, pulls and not is_chosen)):
            print(f"The running daemon {reason}; working on the files.", file=sys.stderr)
            client = None
        elif socket and not client:
            print(f"No daemon is listening at {socket}; working on the files.", file=sys.stderr)
        flags = (f"--{name.replace('_', '-')}={path}" for name, path in folders.items())
        yield client or stack.enter_context(_private_daemon("--library", "--on-demand", *flags))


def show_model(client: laneway.Client, name: str) -> ModelDetails:
    """Return the details of the model that has this name or alias, or raise ModelNotFound."""
    details: ModelDetails = call(client, ShowModel, model=name).model
    return details


def _why_unsuited(client: laneway.Client, folders: dict[str, Path], must_manage: bool) -> str:
    """Return why a running daemon cannot do a library's command, or "" if it can."""
    status = client.status()
    if not status.cache_dir:
        return "is from a release that has no library"
    if any(Path(getattr(status, name)).resolve() != path for name, path in folders.items()):
        return "has other folders"
    if must_manage and not may_manage(client):
        return "is another user's, so it will not serve this model (for that, use sudo)"
    return ""


def _find(client: laneway.Client, model: str | None, kind: ModelKind) -> laneway.ModelStatus | None:
    """Return the daemon's model of this name or source, or with none its usual one of a kind."""
    served = {each.name: each for each in client.status().models}
    if model in served:
        return served[model]
    if not model and len(served) == 1 and (only := next(iter(served.values()))).kind == kind:
        return only
    try:
        if model and not local_path(model).exists():
            with suppress(laneway.ModelNotFound):
                return served.get(show_model(client, model).name)
        summaries = client.models()
    except laneway.InvalidRequest:  # an older daemon, whose models all chat
        summaries = [laneway.ModelSummary(name, "chat", source=name) for name in served]
    if model:
        names = [each.name for each in summaries if _is_same_source(each.source, model)]
    else:
        possible = (kind, None) if kind == "chat" else (kind,)
        ranked = sorted(summaries, key=lambda each: (not each.default, not each.kind))
        names = [each.name for each in ranked if each.kind in possible]
    return served.get(names[0]) if names else None


def _is_same_source(a: str, b: str) -> bool:
    """Return whether two sources are one model on the hub or in a store, or one file or folder."""
    return os.path.realpath(absolute_source(a)) == os.path.realpath(absolute_source(b))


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
def _private_daemon(*more_flags: str) -> Iterator[laneway.Client]:
    """Start a daemon for this command alone, yield a client of it, and stop it afterwards.

    The daemon's progress and errors go straight to standard error.
    """
    with tempfile.TemporaryDirectory(prefix="laneway-") as folder:
        socket = Path(folder, "socket")
        flags = [
            f"--socket={socket}",
            "--log-level=warning",
            "--drain-timeout=0",
            "--http=",
            "--trace=",
            *more_flags,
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
