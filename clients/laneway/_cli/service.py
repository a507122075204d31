"""`laneway service install` writes the files that run the daemon under systemd."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Option

import laneway
from laneway._cli import hub_access, user_state
from laneway_abi import defaults
from laneway_abi.protocol.records import EngineSetting
from laneway_abi.sources import local_path

app = typer.Typer(no_args_is_help=True, help="Run the daemon under systemd.")

_LIGHTER_SANDBOX = (
    "so the service has a lighter sandbox: its system calls are filtered, but the daemon can "
    "write your files. Its workers still confine themselves. --user-namespaces overrides this."
)


@app.command()
def install(
    user: Annotated[bool, Option("--user", help="For this user, not the whole machine.")] = False,
    root: Annotated[
        Path, Option(metavar="DIR", help="Write beneath this folder, as for a package.")
    ] = Path("/"),
    model: Annotated[
        list[str] | None,
        Option("--model", metavar="MODEL", help="For a new configuration; may be repeated."),
    ] = None,
    engine: Annotated[
        EngineSetting | None, Option(help="For a new configuration: what runs a GGUF.")
    ] = None,
    http: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Also listen for HTTP.")
    ] = None,
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="HTTP's keys; only systemd reads it.")
    ] = None,
    user_namespaces: Annotated[
        bool | None,
        Option(
            help="With --user: whether the sandbox may use them. By default, if this machine "
            "allows them; with --root, no.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write the service and socket units, and a configuration if there is none."""
    from laneway._cli.units import InstallPlan

    def beneath_root(path: Path) -> Path:
        """Return where a path of the target machine lies under `--root`."""
        return root / path.relative_to(path.anchor)

    if user_namespaces is not None and not user:
        raise laneway.InvalidRequest("only a service installed with --user has user namespaces")
    plan = InstallPlan(user, model or [], http, api_key_file, engine=engine)
    if user or os.path.isdir(beneath_root(hub_access.own_cache())):  # noqa: PTH112  (Path may raise)
        plan = replace(plan, shared_hub_cache=hub_access.own_cache())
    config = beneath_root(plan.config_path)
    state_folder, notices = defaults.state_dir(), []
    if user:
        if user_namespaces is None and (obstacle := _obstacle_to_user_namespaces(root)):
            user_namespaces = False
            notices.append(f"{obstacle}, {_LIGHTER_SANDBOX}")
        plan = replace(plan, full_sandbox=user_namespaces is not False, state_folder=state_folder)
        if user_state.must_stay_in_config_folder(config.parent, beneath_root(state_folder)):
            plan = replace(plan, state_folder=plan.config_path.parent)
            notices.append(
                f"The service keeps the conversations and controllers in {plan.state_folder}, "
                f"while `laneway serve` uses {state_folder}. To have one folder, stop the "
                "service, move the second away, and install again."
            )
    files = {} if config.exists() else {config: plan.config_text()}
    if not files:
        if model or engine:
            raise laneway.InvalidRequest(
                f"{config} is never overwritten; set the {'model' if model else 'engine'} there, "
                "and install again"
            )
        models, library = _configured_models(config)
        plan = replace(plan, models=models, library=library)
        if not library:
            notices.append(f"To serve what `laneway pull` adds, put `library = true` in {config}.")
    files |= {beneath_root(path): text for path, text in plan.units().items()}
    os.umask(0o022)  # the service's user must be able to read its configuration
    try:
        if user:
            user_state.create_state_folder(config.parent, path := beneath_root(state_folder))
            (path := beneath_root(hub_access.own_cache())).mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            print(f"Wrote {path}")
    except OSError as error:
        raise laneway.Unavailable(
            f"cannot write {path}: {error.strerror}; use sudo, or --user"
        ) from None
    for notice in notices:
        print(notice)
    sudo = "sudo " if "SUDO_USER" in os.environ else ""
    systemctl = "systemctl --user" if user else f"{sudo}systemctl"
    print(
        f"Now run: {systemctl} daemon-reload && {systemctl} enable --now laneway.socket "
        "laneway.service"
    )


def _obstacle_to_user_namespaces(root: Path) -> str | None:
    """Return why a systemd user service cannot count on user namespaces, or None if it can."""
    from laneway._cli.user_namespaces import available_to_services

    if root.resolve() != Path("/"):
        return "With --root, the target machine may not allow user namespaces"
    return None if available_to_services() else "This machine restricts user namespaces"


def _configured_models(config: Path) -> tuple[list[str], bool]:
    """Return the sources and templates that a TOML file names, and whether it serves the library.

    Raise `InvalidRequest` if it is unreadable.
    """
    try:
        table = tomllib.loads(config.read_text("utf-8-sig"))
        settings = msgspec.convert(_in_lower_case(table), _ConfiguredModels, strict=False)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise laneway.InvalidRequest(f"cannot read the configuration {config}: {error}") from None
    named = [settings.model] if isinstance(settings.model, str) else list(settings.model)
    named += [settings.draft_model] if settings.draft_model else []
    for name, own in settings.models.items():
        own = _in_lower_case(own)
        named.append(str(own.get("source", name)))
        named += [str(draft)] if (draft := own.get("draft_model")) else []
        if os.path.isfile(template := local_path(str(own.get("template")))):  # noqa: PTH113
            named.append(str(template))
    return named, not settings.model if settings.library is None else settings.library


class _ConfiguredModels(msgspec.Struct):
    """These are the keys of a configuration that decide what the service must be able to read."""

    model: str | list[str] = []
    models: dict[str, dict[str, object]] = {}
    library: bool | None = None
    draft_model: str = ""


def _in_lower_case(table: dict[str, object]) -> dict[str, object]:
    """Return a table with its keys in lower case and with underscores, as the daemon reads them."""
    return {key.lower().replace("-", "_"): value for key, value in table.items()}
