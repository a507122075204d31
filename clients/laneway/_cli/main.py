"""The `laneway` command starts here."""

import sys

import laneway
from laneway._cli.serve import exec_module


def main() -> None:
    """Run the command line, and turn a Laneway error into a one-line message and status 1."""
    if sys.argv[1:2] == ["serve"]:  # a restart should not wait for typer's import
        exec_module("laneway_daemon", sys.argv[2:])

    from laneway._cli.commands import app

    try:
        app(prog_name="laneway")
    except laneway.Error as error:
        sys.exit(f"laneway: {error}")
