"""The `laneway` command's subcommands and flags are defined here."""

import json
import os
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

import laneway
from laneway._cli import library, service
from laneway._cli.flags import SOURCE_HELP, AsJson, Engine, Socket
from laneway._cli.piped import gather_prompt
from laneway._cli.replies import TerminalChat
from laneway._cli.serve import exec_module
from laneway._cli.session import connect_or_start_daemon, exit_cleanly_on_signals
from laneway._requests import Options
from laneway_abi import defaults
from laneway_abi.protocol.options import Priority

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables leave a third of the terminal for the words
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(library.app)
app.add_typer(service.app, name="service")

_ANY_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def _show_version(wanted: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if wanted:
        print(f"laneway {laneway.__version__}")
        raise typer.Exit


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
        Argument(
            metavar="PROMPT", help="Standard input is added to it. With neither, a chat opens."
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            envvar="LANEWAY_MODEL",
            help=f"A name from `laneway list`, or a source. {SOURCE_HELP} By default "
            "the daemon's default or first chat model, or else "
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
    stdin: Annotated[
        bool | None,
        Option(
            help="Wait for all of standard input, or ignore it. By default, with a PROMPT, it is "
            "read until it gives nothing for 3 s.",
            show_default=False,
        ),
    ] = None,
    stats: Annotated[
        bool | None,
        Option(
            help="Whether each reply's tokens and speed go to standard error. By default, if that "
            "is a terminal.",
            show_default=False,
        ),
    ] = None,
    history: Annotated[
        bool, Option(help="Whether a chat's lines are stored, for the up arrow to bring back.")
    ] = True,
    socket: Socket = None,
) -> None:
    """Answer a prompt, on the running daemon or else on a private one."""
    exit_cleanly_on_signals()
    if raw and system is not None:
        raise typer.BadParameter("a raw prompt has no system message", param_hint="--system")
    prompt = gather_prompt(" ".join(words) if words else None, use_stdin=stdin)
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
        shows_stats = sys.stderr.isatty() if stats is None else stats
        chat = TerminalChat(client, options, system, raw=raw, shows_stats=shows_stats)
        if prompt is None:
            from laneway._cli.chat import chat_on_terminal  # prompt_toolkit is slow to import

            chat_on_terminal(chat, keeps_history=history)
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
            help=f"{SOURCE_HELP} By default the daemon's first embedding model, or else "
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

    exit_cleanly_on_signals()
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
def status(as_json: AsJson = False, socket: Socket = None) -> None:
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
