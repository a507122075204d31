"""These subcommands of `laneway` manage the library of models, through a daemon."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

import laneway
from laneway._cli.flags import SOURCE_HELP, AsJson, CacheDir, Engine, Socket, StateDir
from laneway._cli.session import connect_to_library, show_model
from laneway._manage import call, may_manage
from laneway_abi.defaults import hub_cache
from laneway_abi.protocol import requests as r
from laneway_abi.protocol.records import FreedFile, WeightType
from laneway_abi.quantities import format_bytes
from laneway_abi.sources import absolute_source, hub_name, local_path, ollama_name

app = typer.Typer()

Name = Annotated[str, Argument(metavar="NAME", help="A model's name or alias.")]


@app.command()
def pull(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help=f"{SOURCE_HELP} Or a name, to update it.")
    ],
    name: Annotated[
        str | None, Option("--as", metavar="NAME", help="Its name in the library.")
    ] = None,
    weights: Annotated[
        WeightType,
        Option(
            envvar="LANEWAY_WEIGHTS",
            help="The type to pack safetensors as, unless the daemon or an earlier pull set one.",
        ),
    ] = "q8",
    engine: Engine = None,
    as_json: AsJson = False,
    socket: Socket = None,
    state_dir: StateDir = None,
    cache_dir: CacheDir = None,
) -> None:
    """Add a model to the library, or update it: download it, and pack its weights."""
    from laneway._cli.listing import showing_progress  # rich is slow to import

    is_path = not hub_name(model) and ollama_name(model) is None
    is_here = is_path and os.path.lexists(local_path(model))
    may_be_name = not is_here and "/" not in model
    given = context.get_parameter_source("weights")
    with (
        connect_to_library(socket, state_dir, cache_dir, pulls=True) as client,
        showing_progress() as show,
    ):
        theirs, is_set = client.status().hub_cache, os.environ.keys() & {"HF_HOME", "HF_HUB_CACHE"}
        if is_set and not is_path and theirs != str(hub_cache()):
            _say(f"The running daemon downloads into its own cache, {theirs}.")
        try:
            pulled = call(
                client,
                r.PullModel,
                show,
                source=absolute_source(model) if is_path and not may_be_name else model,
                name=name,
                weights=None if given and given.name == "DEFAULT" else weights,
                engine=engine,
                token=_hub_token() if may_manage(client) and not is_path else None,
            )
        except laneway.Unavailable as error:
            if is_here and str(error).startswith(("there is no", "[Errno 13]")):
                raise laneway.Unavailable(
                    f"the daemon cannot see {model} ({error}). A service sees no /tmp, and the "
                    "system's sees no home folder; move the model to a folder such as /srv/models"
                ) from None
            raise
    if not pulled.served:
        _say("The running daemon serves only its --model; restart it with --library to add this.")
    if as_json:
        _print_json({k: v for k, v in msgspec.structs.asdict(pulled).items() if k != "id"})
        return
    called = f"Its name is {pulled.name}. " * (pulled.name != model)
    _say(f"{called}It runs on the {pulled.engine} engine because {pulled.engine_reason}.")
    print(f"{model} is ready as {pulled.weights}: {pulled.path}")


@app.command("list")
def list_models(
    as_json: AsJson = False,
    socket: Socket = None,
    state_dir: StateDir = None,
    cache_dir: CacheDir = None,
) -> None:
    """List the models, and those of Ollama's that could be added."""
    with connect_to_library(socket, state_dir, cache_dir) as client:
        answer = call(client, r.ListModels, offers=True)
    if as_json:
        _print_json(answer.models)
    else:
        from laneway._cli.listing import print_models

        print_models(answer.models)
    if answer.unserved:
        _say(f"With --library, the daemon would also serve: {', '.join(answer.unserved)}")


@app.command()
def show(
    name: Name,
    template: Annotated[bool, Option("--template", help="Print only its chat template.")] = False,
    as_json: AsJson = False,
    socket: Socket = None,
    state_dir: StateDir = None,
    cache_dir: CacheDir = None,
) -> None:
    """Describe a model: what it is, its settings and its files."""
    from laneway._cli.listing import print_details
    from laneway._cli.replies import print_safely

    with connect_to_library(socket, state_dir, cache_dir) as client:
        details = show_model(client, name)
    if as_json:
        _print_json(details)
    elif template:
        print_safely(details.template, sys.stdout)
    else:
        print_details(details)


@app.command()
def stop(
    name: Name,
    as_json: AsJson = False,
    socket: Socket = None,
    state_dir: StateDir = None,
    cache_dir: CacheDir = None,
) -> None:
    """Unload a model from memory, once its open requests have ended."""
    with connect_to_library(socket, state_dir, cache_dir) as client:
        count = call(client, r.StopModel, model=name).open_requests
    if as_json:
        _print_json({"name": name, "loaded": bool(count), "open_requests": count})
    elif count:
        print(f"{name} will be unloaded when its open requests ({count}) have ended.")
    else:
        print(f"{name} is unloaded.")


@app.command("rm")
def remove(
    names: Annotated[list[str], Argument(metavar="NAME...", help="The models' names.")],
    as_json: AsJson = False,
    socket: Socket = None,
    state_dir: StateDir = None,
    cache_dir: CacheDir = None,
) -> None:
    """Remove models from the library, with the downloads and packed weights that only they used."""
    freed: list[FreedFile] = []
    with connect_to_library(socket, state_dir, cache_dir) as client:
        for name in names:
            freed += (files := call(client, r.RemoveModel, model=name).files)
            if not as_json:
                print(f"Removed {name}, and freed {format_bytes(_total_bytes(files))}.")
    if as_json:
        _print_json({"removed": names, "freed_bytes": _total_bytes(freed), "files": freed})


@app.command()
def prune(
    prompts: Annotated[bool, Option("--prompts", help="Empty the disk cache instead.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")] = False,
    as_json: AsJson = False,
    socket: Socket = None,
    state_dir: StateDir = None,
    cache_dir: CacheDir = None,
) -> None:
    """Delete Laneway's own downloads and packed weights that no listed model needs."""
    with connect_to_library(socket, state_dir, cache_dir) as client:
        freed: list[FreedFile] = call(client, r.Prune, dry_run=dry_run, prompts=prompts).files
    if as_json:
        _print_json({"dry_run": dry_run, "freed_bytes": _total_bytes(freed), "files": freed})
        return
    for file in freed:
        print(f"{format_bytes(file.size_bytes):>8}  {file.path}")
    print(f"{'Would free' if dry_run else 'Freed'} {format_bytes(_total_bytes(freed))}.")


@app.command()
def reload(
    api_key_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="Send the keys in this file, if the daemon may not read it."),
    ] = None,
    socket: Socket = None,
) -> None:
    """Have the daemon read its models and API keys again, as SIGHUP does, and say how it went."""
    try:
        keys = api_key_file.read_text("utf-8-sig") if api_key_file else None
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise laneway.InvalidRequest(
            f"cannot read the API keys in {api_key_file}: {cause}"
        ) from None
    with laneway.connect(socket, reconnect_s=0) as client:
        call(client, r.Reload, keys=keys)
    print("The daemon has reloaded.")


def _hub_token() -> str | None:
    """Return any Hugging Face token of the caller's, or else of the user behind `sudo`."""
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return None
    with suppress(OSError, UnicodeError):
        if token := get_token():
            return token
        if user := os.environ.get("SUDO_USER"):
            return local_path(f"~{user}/.cache/huggingface/token").read_text().strip() or None
    return None


def _total_bytes(files: list[FreedFile]) -> int:
    """Return the sum of some files' sizes."""
    return sum(file.size_bytes for file in files)


def _print_json(value: object) -> None:
    """Print records as JSON."""
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def _say(text: str) -> None:
    """Print a remark on standard error."""
    print(text, file=sys.stderr)
