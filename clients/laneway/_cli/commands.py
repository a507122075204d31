"""The `laneway` command's subcommands and flags are defined here."""

import json
import os
import signal
import subprocess
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

import laneway
from laneway._cli import service
from laneway._cli.replies import TerminalChat, chat_on_terminal, read_prompt
from laneway._cli.serve import exec_module
from laneway._cli.session import connect_or_start_daemon
from laneway._requests import Options
from laneway_abi import defaults
from laneway_abi.model_spec import EngineSetting, ModelSpec, WeightType
from laneway_abi.processes.children import child_environment
from laneway_abi.processes.packer import UPDATE, packer_command, read_packer_output
from laneway_abi.protocol.options import Priority

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables leave a third of the terminal for the words
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(service.app, name="service")

_ANY_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_MODEL_HELP = "A Hugging Face id, a checkpoint folder, a GGUF file, repo:quant or ollama:NAME."
Socket = Annotated[
    Path | None,
    Option(metavar="PATH", help="The daemon's socket; by default this user's, then the system's."),
]
Engine = Annotated[
    EngineSetting | None,
    Option(
        envvar="LANEWAY_ENGINE",
        help="What runs a GGUF. By default, auto: the native engine if it can.",
    ),
]


def _show_version(wanted: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if wanted:
        print(f"laneway {laneway.__version__}")
        raise typer.Exit


def _exit_cleanly_on_signals() -> None:
    """Make SIGTERM and SIGHUP end the command as an exit does, which stops a private daemon."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Run or use the LLM inference daemon that every program on this machine shares."""


@app.command()
def run(
    words: Annotated[
        list[str] | None,
        Argument(metavar="PROMPT", help="Without one: standard input, or a chat on a terminal."),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            envvar="LANEWAY_MODEL",
            help=f"{_MODEL_HELP} By default the daemon's first chat model, or else "
            f"{defaults.DEFAULT_MODEL}.",
        ),
    ] = None,
    engine: Engine = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_tokens: Annotated[int | None, Option(metavar="N", min=0, help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(metavar="T", min=0, help="0 is greedy.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, help="Repeats an earlier reply.")
    ] = None,
    think: Annotated[
        bool | None, Option(help="Whether a model that can reason does.", show_default=False)
    ] = None,
    date: Annotated[
        datetime | None,
        Option(
            formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="What the template takes for today."
        ),
    ] = None,
    controller: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="A WebAssembly module that steers the reply.",
        ),
    ] = None,
    controller_arg: Annotated[
        str | None, Option(metavar="TEXT", help="The controller's argument.")
    ] = None,
    socket: Socket = None,
) -> None:
    """Answer a prompt, on the running daemon or else on a private one."""
    _exit_cleanly_on_signals()
    if raw and system is not None:
        raise typer.BadParameter("a raw prompt has no system message", param_hint="--system")
    prompt = " ".join(words) if words else None
    if prompt is None and not sys.stdin.isatty():
        prompt = read_prompt()
    daemon = connect_or_start_daemon(socket, model, engine, controllers=bool(controller))
    with daemon as (client, served):
        options = Options(
            model=served,
            think=think,
            date=date.date() if date else None,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            priority="interactive",
            controller=client.upload_controller(controller.read_bytes()) if controller else None,
            controller_arg=controller_arg,
        )
        chat = TerminalChat(client, options, system, raw=raw)
        if prompt is None:
            chat_on_terminal(chat)
        else:
            chat.ask(prompt)


@app.command()
def embed(
    file: Annotated[
        Path | None,
        Argument(metavar="FILE", help="One text on each line. Without one: standard input."),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help=f"{_MODEL_HELP} By default the daemon's first embedding model, or else "
            f"{defaults.DEFAULT_EMBEDDING_MODEL}.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Write JSON lines here, or an array if .npy."),
    ] = None,
    prompt: Annotated[
        str | None, Option(metavar="NAME", help="One of the model's own prompts, such as query.")
    ] = None,
    dimensions: Annotated[int | None, Option(metavar="N", min=1, help="Keep this many.")] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a line that is too long, and do not refuse it.")
    ] = False,
    priority: Annotated[Priority, Option(help="Its place beside other work.")] = "background",
    socket: Socket = None,
) -> None:
    """Write the vector of each line that is not blank, as JSON lines or a NumPy array."""
    from laneway._cli.embed import embed_lines, read_lines, write_vectors  # NumPy is slow to import

    _exit_cleanly_on_signals()
    if out and not os.access(out if out.exists() else out.parent, os.W_OK):
        raise laneway.InvalidRequest(f"cannot write {out}: no such folder, or no permission")
    lines = read_lines(None if str(file) == "-" else file)
    with connect_or_start_daemon(socket, model, None, kind="embedding") as (client, served):
        embed_texts = partial(
            client.embed,
            model=served,
            priority=priority,
            prompt=prompt,
            dimensions=dimensions,
            truncate=truncate,
        )
        vectors = embed_lines(lines, embed_texts)
    if not out:
        write_vectors(lines, vectors, sys.stdout.buffer, npy=False)
        return
    try:
        with out.open("wb") as written:
            write_vectors(lines, vectors, written, npy=out.suffix.lower() == ".npy")
    except OSError as error:
        raise laneway.InvalidRequest(f"cannot write {out}: {error.strerror}") from None


@app.command(add_help_option=False, context_settings=_ANY_FLAGS)
def serve(context: typer.Context) -> None:
    """Run the daemon in the foreground."""
    exec_module("laneway_daemon", context.args)


@app.command(add_help_option=False, context_settings=_ANY_FLAGS)
def cluster(context: typer.Context) -> None:
    """Run several daemons on Ray Serve, behind one HTTP endpoint."""
    exec_module("laneway_daemon.cluster", context.args)


@app.command()
def status(
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False, socket: Socket = None
) -> None:
    """Show the daemon's models, workers, lanes and queue."""
    with laneway.connect(socket, reconnect_s=0) as client:
        report = client.status()
    if as_json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))
    else:
        from laneway._cli.status import show_status  # rich is slow to import

        show_status(report)


@app.command()
def top(
    interval: Annotated[
        float, Option(metavar="S", min=0.05, max=3600, help="Seconds between updates.")
    ] = 1.0,
    socket: Socket = None,
) -> None:
    """Watch the lanes, queue, rates and KV use, live."""
    from laneway._cli.status import show_live

    if not sys.stdout.isatty():
        raise laneway.InvalidRequest(
            "top needs a terminal; for a script, use `laneway status --json`"
        )
    with laneway.connect(socket, reconnect_s=0) as client:
        show_live(client.status, interval)


@app.command()
def pull(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)],
    weights: Annotated[
        WeightType, Option(envvar="LANEWAY_WEIGHTS", help="The type to pack safetensors as.")
    ] = "q8",
    engine: Engine = None,
    cache_dir: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="LANEWAY_CACHE_DIR", help="Where packed weights are kept."),
    ] = None,
) -> None:
    """Download a model, or its newest revision, and pack its weights ahead of time."""
    cache = cache_dir.expanduser() if cache_dir else defaults.cache_dir()
    command = packer_command(ModelSpec(model, model, engine or "auto", weights), cache, 0, UPDATE)
    packer = subprocess.run(
        command, stdout=subprocess.PIPE, env=child_environment(), start_new_session=True
    )
    packed = read_packer_output(packer.returncode, packer.stdout)
    print(
        f"It runs on the {packed.choice.engine} engine because {packed.choice.reason}.",
        file=sys.stderr,
    )
    print(f"{model} is ready as {weights if packed.folder else 'GGUF'}: {packed.weights_files[0]}")
