"""`laneway service`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import laneway

app = typer.Typer(no_args_is_help=True, help="Run the daemon under systemd.")


@app.command()
def install(
    user: Annotated[bool, Option("--user", help="For this user, not the whole machine.")] = False,
    root: Annotated[Path, Option(help="Write beneath this folder, as for a package.")] = Path("/"),
    model: Annotated[str | None, Option(help="The model, for a new configuration.")] = None,
    http: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Also listen for HTTP.")
    ] = None,
    api_key_file: Annotated[Path | None, Option(help="HTTP's keys; only systemd reads it.")] = None,
) -> None:
    """Write the service and socket units, and a configuration if there is none."""
    from laneway._cli.units import Install

    def beneath_root(path: Path) -> Path:
        return root / path.relative_to(path.anchor)

    plan = Install(user, model, http, api_key_file)
    files = {beneath_root(path): text for path, text in plan.units().items()}
    config = beneath_root(plan.config_path)
    if not config.exists():
        files[config] = plan.config()
    elif model:
        raise laneway.InvalidRequest(
            f"{config} exists and is never overwritten; set the model there"
        )
    os.umask(0o022)  # the service's user must be able to read its configuration
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            print(f"Wrote {path}")
    except OSError as error:
        raise laneway.Unavailable(
            f"cannot write {path}: {error.strerror}; use sudo, or --user"
        ) from None
    systemctl = "systemctl --user" if user else "systemctl"
    print(
        f"Now run: {systemctl} daemon-reload && {systemctl} enable --now laneway.socket "
        "laneway.service"
    )
