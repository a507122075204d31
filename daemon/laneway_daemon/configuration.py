"""Settings are read here from flags, the environment and TOML, and written back as flags."""

import argparse
import difflib
import json
import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import replace

from laneway_abi.sources import local_path
from laneway_daemon.settings import ModelSettings, Settings, SettingsError

_PATHS = {"socket", "api_key_file", "state_dir", "cache_dir", "extra_hub_cache", "trace"}
_TYPES = get_type_hints(Settings, include_extras=True)
_MODEL_TYPES = get_type_hints(ModelSettings, include_extras=True)


class Configuration(NamedTuple):
    """These are the settings, with the config file if that is what names their models."""

    settings: Settings
    models_file: Path | None


def load_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> Settings:
    """Build `Settings` from flags, `LANEWAY_` variables and the TOML file, in that precedence.

    `--config` or `LANEWAY_CONFIG` names the file. Raise SettingsError for a bad value or file.
    A `--model` overrules the file's tables of other models too, unless the library is served.
    """
    return read_configuration(arguments, environment).settings


def read_configuration(arguments: Sequence[str], environment: Mapping[str, str]) -> Configuration:
    """Do as `load_settings` does, and also say which file names the models."""
    flags = vars(_build_parser().parse_args(arguments))
    config = flags["config"] or environment.get("LANEWAY_CONFIG")
    path = Path(_expand_home(config or ""))
    from_file = _read_file(path) if config else {}

    values = {}
    for name in _TYPES:
        variable = f"LANEWAY_{name.upper()}"
        sources = (
            (_flag(name), flags[name]),
            (variable, environment.get(variable) or None),
            (f"{name} in {config}", from_file.get(name)),
        )
        if given := next((source for source in sources if source[1] is not None), None):
            values[name] = _convert(name, *given, folder=path.parent)
    settings = Settings(**values)
    is_overruled = (flags["model"] or environment.get("LANEWAY_MODEL")) and not flags["models"]
    if is_overruled and not settings.library:
        named = {name: own for name, own in settings.models.items() if name in settings.model}
        settings = replace(settings, models=named)
    decides = config and not is_overruled
    return Configuration(_check_consistency(settings), path.absolute() if decides else None)


def settings_from(table: Mapping[str, object], source: str) -> Settings:
    """Build `Settings` from a mapping with the TOML file's keys, or raise SettingsError.

    `source` says where the mapping came from, for error messages.
    """
    values = _normalize_keys(table, source, _TYPES)
    return _check_consistency(
        Settings(**{n: _convert(n, f"{n} in {source}", v) for n, v in values.items()})
    )


def as_flags(settings: Settings) -> list[str]:
    """Return the command-line flags for every setting that differs from its default."""
    flags = []
    for name in _TYPES:
        if (value := getattr(settings, name)) != getattr(Settings(), name):
            if isinstance(value, bool):
                flags.append(_flag(name if value else f"no_{name}"))
            elif isinstance(value, dict):
                flags.append(f"{_flag(name)}={json.dumps(msgspec.to_builtins(value))}")
            else:
                values = value if isinstance(value, list | tuple) else [value]
                flags += [f"{_flag(name)}={each}" for each in values]
    return flags


def _check_consistency(settings: Settings) -> Settings:
    """Return the settings unchanged, or raise SettingsError if they contradict each other."""
    if len(set(settings.model)) < len(settings.model):
        raise SettingsError("--model: a model is listed twice")
    if settings.context and settings.kv_tokens and settings.kv_tokens < settings.context:
        raise SettingsError(
            f"--kv-tokens {settings.kv_tokens} cannot hold one --context of {settings.context}"
        )
    if settings.disk_cache and settings.share_prefixes == "off":
        raise SettingsError("--disk-cache is of no use with --share-prefixes off")
    return settings


def _flag(name: str) -> str:
    """Return a setting's flag, such as `--kv-tokens` for `kv_tokens`."""
    return "--" + name.replace("_", "-")


def _description(name: str) -> str:
    """Return a setting's help text."""
    return str(get_args(_TYPES[name])[-1].description)


def _is_list(name: str) -> bool:
    """Return whether the setting `name` is declared as a `list`. `model`, a tuple, is not."""
    return get_origin(get_args(_TYPES[name])[0]) is list


def _build_parser() -> argparse.ArgumentParser:
    """Build the parser of `laneway serve`, with a flag for each setting."""
    parser = argparse.ArgumentParser(
        "laneway serve",
        usage="%(prog)s [--model MODEL] [--http HOST:PORT] [--config FILE] [FLAG...]",
        description="Run the daemon in the foreground.",
        epilog="A flag beats the variable LANEWAY_<FLAG>, which beats the TOML file.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file with these settings as its keys"
    )
    for field in msgspec.structs.fields(Settings):
        flag, about = _flag(field.name), _description(field.name)
        if get_args(_TYPES[field.name])[0] in (bool, bool | None):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=about)
        else:
            if isinstance(field.default, str | int | float):
                about += f" (default: {field.default})"
            repeats = field.name == "model" or _is_list(field.name)
            parser.add_argument(
                flag, action="append" if repeats else "store", metavar="X", help=about
            )
    return parser


def _convert(name: str, source: str, value: object, *, folder: Path = Path()) -> Any:
    """Convert a raw value to its setting's type, or raise a SettingsError that names `source`.

    The paths in a model's table are relative to `folder`.
    """
    if name == "models":
        value = _read_tables(value, source, folder)
    if isinstance(value, str) and name in _PATHS:
        value = _expand_home(value)
    if isinstance(value, str) and name == "model":  # whole, since a path may hold anything
        value = [value]
    if isinstance(value, str) and name == "kv":
        value = _kv_type(value)
    if isinstance(value, str) and _is_list(name):
        value = value.replace(",", " ").split()
    try:
        return msgspec.convert(value, _TYPES[name], strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(
            f"{source} cannot be {value!r} ({error}). It sets: {_description(name)}"
        ) from None


def _kv_type(text: str) -> str:
    """Return a type of KV cache in Laneway's spelling, given that or llama.cpp's."""
    return text.lower().replace("q8_0", "q8")


def _read_tables(tables: object, source: str, folder: Path) -> dict[str, ModelSettings]:
    """Return each model's settings by its name, from TOML tables or from JSON text."""
    try:
        tables = json.loads(tables) if isinstance(tables, str) else tables
        checked = msgspec.convert(tables, dict[str, dict[str, Any]])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise SettingsError(
            f"{source} must have a table for each model, as in [models.NAME] ({error}); for a "
            "list of models, the key is `model`"
        ) from None
    return {
        name: _read_table(name, table, f"the model {name!r} of {source}", folder)
        for name, table in checked.items()
    }


def _read_table(model: str, table: Mapping[str, Any], source: str, folder: Path) -> ModelSettings:
    """Return one model's settings, with its template read from the file that it may name."""
    if any(isinstance(value, dict) for value in table.values()):
        raise SettingsError(f'{source} holds a table; quote a name with a dot: [models."a.b"]')
    values = {}
    for name, value in _normalize_keys(table, source, _MODEL_TYPES).items():
        if isinstance(value, str) and name in ("aliases", "stop"):
            value = [value]
        if isinstance(value, str) and name == "kv":
            value = _kv_type(value)
        try:
            values[name] = msgspec.convert(value, _MODEL_TYPES[name], strict=False)
        except msgspec.ValidationError as error:
            raise SettingsError(f"{source}: {name} cannot be {value!r:.200} ({error})") from None
    if os.path.lexists(path := folder / local_path(values.get("source", model))):
        values["source"] = str(path.absolute())
    if (draft := values.get("draft_model")) and os.path.lexists(path := folder / local_path(draft)):
        values["draft_model"] = str(path.absolute())
    if given := values.get("template"):
        values["template"] = _read_template(given, source, folder)
    return ModelSettings(**values)


def _read_template(given: str, source: str, folder: Path) -> str:
    """Return a chat template that is given as Jinja or as a path, once it is known to compile."""
    from laneway_daemon.text.template import check_template  # Jinja is slow to import

    try:
        is_jinja = "{{" in given or "{%" in given
        text = given if is_jinja else (folder / local_path(given)).read_text("utf-8-sig")
        check_template(text)
    except (OSError, ValueError) as error:
        raise SettingsError(f"{source}: its template cannot be used: {error}") from None
    return text


def _expand_home(path: str) -> str:
    """Replace a leading `~` or `~user` in a path with that home folder."""
    return os.path.expanduser(path)  # noqa: PTH111  (Path raises for an unknown user)


def _read_file(path: Path) -> dict[str, object]:
    """Read a TOML file, and return its values by the names of their settings."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"cannot read the configuration {path}: {error}") from None
    return _normalize_keys(table, str(path), _TYPES)


def _normalize_keys(
    table: Mapping[str, object], source: str, known: Collection[str]
) -> dict[str, object]:
    """Return a TOML table with its keys in lower case, and with underscores for hyphens.

    Raise SettingsError, naming `source`, if a key is not `known` or two keys name the same one.
    """
    values: dict[str, object] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, cutoff=0)[0]
            raise SettingsError(f"{source} has an unknown key {key!r}; did you mean {nearest!r}?")
        if name in values:
            raise SettingsError(f"{source} sets {name} twice")
        values[name] = value
    return values
